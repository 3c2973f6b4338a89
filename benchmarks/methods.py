"""The paper's tables at a scale that two cores manage, and whether its claims hold there."""

from pathlib import Path

from claims import as_markdown, judge
from fewdistill.methods import SHIPPED
from fewdistill.runs.scoreboard import read_scores, scoreboard
from protocol import Comparison, parser

WITH_THREE_SEEDS = ("scratch", "finetune", "kd", "l2tww", "ensemble", "ensemble_uniform")
ON_THE_CURVE = ("scratch", "attention", "l2tww", "ensemble_external")
LARGER_SIZES = (200, 400, 700, 1000)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cub", type=Path, required=True, help="the CUB_200_2011 folder")
    options = arguments.parse_args()
    cifar, cub = Comparison.of_cifar(options.cifar, options.out), Comparison.of_cub(options.cub, options.out)
    curve = [Comparison.of_curve(options.cifar, options.out, size) for size in LARGER_SIZES]
    for seed in range(3):
        for method in WITH_THREE_SEEDS if seed else SHIPPED:
            cifar.run(seed, method)
    cifar.run(0, "ensemble", hypergradient="exact")
    for method in SHIPPED:
        cub.run(0, method)
    for size in curve:
        for method in ON_THE_CURVE:
            size.run(0, method)
    for comparison in (cifar, cub, curve[0]):
        print(f"{comparison.folder}\n{scoreboard(read_scores(comparison.folder))}\n")
    print(as_markdown(judge(cifar.folder, cub.folder, curve[0].folder)))


if __name__ == "__main__":
    main()
