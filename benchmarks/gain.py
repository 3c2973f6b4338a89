"""What distillation adds to a ResNet-18 from random weights, each side at its best learning rate."""

from protocol import Comparison, parser

LEARNING_RATES = (0.03, 0.1, 0.3)
STUDENTS = {"labels alone": "scratch", "distilled": "ensemble"}


def main() -> None:
    options = parser(__doc__).parse_args()
    cifar = Comparison.of_cifar(options.cifar, options.out)
    chosen = []
    print("| student | learning rate | validation % | test % |\n| --- | --- | --- | --- |")
    for name, method in STUDENTS.items():
        found = {lr: cifar.student_metrics(0, method, lr=lr) for lr in LEARNING_RATES}
        best = max(found, key=lambda lr: found[lr]["val_accuracy"])
        chosen.append(found[best]["test_accuracy"])
        for lr, metrics in found.items():
            test = f"{100 * chosen[-1]:.1f}" if lr == best else ""
            print(f"| {name} | {lr} | {100 * metrics['val_accuracy']:.1f} | {test} |")
    print(f"\nGain: {100 * (chosen[1] - chosen[0]):.1f} points")


if __name__ == "__main__":
    main()
