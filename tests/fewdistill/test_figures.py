from fewdistill.reporting import figures


def test_models_of_one_cost_lie_in_the_middle_of_a_readable_axis(monkeypatch):
    monkeypatch.setattr(figures, "png", lambda figure: figure)
    rows = [{"ms": 93.3, "mb": 87, "accuracy": own, "held_out": 0.87} for own in (0.93, None)]
    for panel, cost in zip(figures.options(rows).axes, (93.3, 87), strict=True):
        low, high = panel.get_xlim()
        assert cost / 2 < low < cost / 1.2 and cost * 1.2 < high < cost * 2
