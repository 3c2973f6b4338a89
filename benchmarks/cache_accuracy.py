"""What the fast path costs in accuracy: recorded views and rarer meta updates, against neither."""

from statistics import mean

from protocol import Comparison, parser

SEEDS = range(3)
PATHS = {"tuned": {}, "live": {"views": 0, "meta_every": 1}}


def main() -> None:
    options = parser(__doc__).parse_args()
    cifar = Comparison.of_cifar(options.cifar, options.out)
    print("| path | test % by seed | mean |\n| --- | --- | --- |")
    for name, changes in PATHS.items():
        found = [cifar.student_metrics(seed, "ensemble", **changes) for seed in SEEDS]
        accuracies = [100 * metrics["test_accuracy"] for metrics in found]
        print(f"| {name} | {', '.join(f'{a:.1f}' for a in accuracies)} | {mean(accuracies):.1f} |")


if __name__ == "__main__":
    main()
