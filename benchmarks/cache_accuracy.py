"""What the fast path costs in accuracy: recorded views and rarer meta updates, against neither."""

from statistics import mean

from cifar_protocol import arguments, student_metrics

SEEDS = range(3)
PATHS = {"tuned": {}, "live": {"views": 0, "meta_every": 1}}


def main() -> None:
    options = arguments(__doc__)
    print("| path | test % by seed | mean |\n| --- | --- | --- |")
    for name, changes in PATHS.items():
        found = [student_metrics(options.cifar, options.out, seed, "ensemble", **changes) for seed in SEEDS]
        accuracies = [100 * metrics["test_accuracy"] for metrics in found]
        print(f"| {name} | {', '.join(f'{a:.1f}' for a in accuracies)} | {mean(accuracies):.1f} |")


if __name__ == "__main__":
    main()
