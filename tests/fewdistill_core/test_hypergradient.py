import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fewdistill_core.meta.hypergradient import LookAhead, Phase, judges_among, make_twice_differentiable
from fewdistill_core.meta.learner import build_learner
from fewdistill_core.meta.lookahead import inner_optimizer
from fewdistill_core.meta.matching import transfer_loss
from fewdistill_core.meta.meta_networks import uniform_weights
from fewdistill_core.networks import NetworkSpec, build_network
from fewdistill_core.networks.cpu_layers import adapt_layers
from fewdistill_core.networks.layer_rates import LayerRates
from fewdistill_core.optimizers import build_optimizer
from fewdistill_core.seeding import seeded
from support.networks import Maps, copy_of_state, cosine, flat, images_and_labels, same_state, tiny_network

PHASES = [Phase("merged", 2, 1.0), Phase("external", 1, 0.5)]


def scene(lr, optimizer_name="sgd", student=None, dtype=torch.float64, by_depth=None):
    """A look-ahead from an optimiser that already has momentum, with the weights a and that optimiser."""
    images, labels = images_and_labels()
    images = images.to(dtype)
    sources = {"merged": tiny_network(1).to(dtype), "external": tiny_network(2, width=6).to(dtype)}
    with seeded(3), torch.no_grad():
        targets = {name: source(images).maps for name, source in sources.items()}
        shapes = [Maps(name, source) for name, source in sources.items()]
        learner = build_learner(student or tiny_network(activation="gelu"), shapes, "near").to(dtype)
    weights = {
        name: [a.to(dtype) for a in uniform_weights(learner.pairs(name), maps).combined()]
        for name, maps in targets.items()
    }
    shares = LayerRates("student", by_depth, 3 if by_depth else 1).apply(learner.student)
    parameters = list(learner.trainable().values())
    optimizer = build_optimizer(optimizer_name, parameters, lr, 1e-4, shares)
    outputs, errors = learner(images, targets)
    loss = F.cross_entropy(outputs.logits, labels) + sum(transfer_loss(errors[s], weights[s]) for s in errors)
    loss.backward()
    optimizer.step()
    inner = inner_optimizer(optimizer, parameters)
    return LookAhead(learner, inner, PHASES, images, labels, targets, dtype), weights, optimizer


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.05), ("adamw", 1e-3)])
def test_exact_matches_finite_differences(optimizer, lr):
    look_ahead, weights, _ = scene(lr, optimizer)
    exact = look_ahead.exact(weights)
    for source in weights:
        with seeded(source):
            direction = [torch.randn_like(a) for a in weights[source]]
        ahead, behind = (
            look_ahead.label_loss(
                weights | {source: [a + step * d for a, d in zip(weights[source], direction, strict=True)]}
            ).item()
            for step in (1e-9, -1e-9)  # short, as the loss jumps where a max-pool changes its choice
        )
        assert (flat(exact[source]) @ flat(direction)).item() == pytest.approx(
            (ahead - behind) / 2e-9, rel=1e-4
        )


def test_look_ahead_takes_the_steps_that_torch_optim_would():
    look_ahead, weights, optimizer = scene(0.05)
    learner, optimizer = copy.deepcopy((look_ahead.learner, optimizer))
    for source, scale in [("merged", 1.0), ("merged", 1.0), ("external", 0.5), (None, None)]:
        for parameter in learner.parameters():
            parameter.grad = torch.zeros_like(parameter)  # momentum moves those that a loss does not reach
        outputs, errors = learner(look_ahead.images, look_ahead.targets)
        if source:
            (scale * transfer_loss(errors[source], weights[source])).backward()
        else:
            F.cross_entropy(outputs.logits, look_ahead.labels).backward()
        optimizer.step()
    expected = F.cross_entropy(learner.student(look_ahead.images).logits, look_ahead.labels)
    assert look_ahead.label_loss(weights).item() == pytest.approx(expected.item(), rel=1e-9)


def test_judges_are_kept_out_of_the_steps_and_alone_give_the_verdict():
    look_ahead, weights, optimizer = scene(0.05)
    judges = judges_among(look_ahead.labels, None)
    learner, optimizer = copy.deepcopy((look_ahead.learner, optimizer))
    for source, scale in [("merged", 1.0), ("merged", 1.0), ("external", 0.5), (None, None)]:
        for parameter in learner.parameters():
            parameter.grad = torch.zeros_like(parameter)
        outputs, errors = learner(look_ahead.images, look_ahead.targets)
        if source:
            others = ([own[~judges] for own in group[source]] for group in (errors, weights))
            (scale * (~judges).double().mean() * transfer_loss(*others)).backward()
        else:
            F.cross_entropy(outputs.logits[~judges], look_ahead.labels[~judges]).backward()
        optimizer.step()
    expected = F.cross_entropy(learner.student(look_ahead.images).logits[judges], look_ahead.labels[judges])
    assert replace(look_ahead, judges=judges).label_loss(weights).item() == pytest.approx(
        expected.item(), rel=1e-9
    )


def test_cheap_agrees_with_exact_under_judges():
    look_ahead, weights, _ = scene(1e-6)
    judged = replace(look_ahead, judges=judges_among(look_ahead.labels, None))
    exact, cheap = judged.exact(weights), judged.cheap()
    assert all(cosine(flat(exact[source]), flat(cheap[source])) > 0.999 for source in weights)


def test_no_judge_is_unlabelled_or_has_a_repeat_among_the_others():
    labels, indices = torch.tensor([0, -1, 1, 2, 0, 1, -1]), torch.tensor([5, 9, 6, 7, 5, 8, 10])
    assert judges_among(labels, indices).tolist() == [True, False, False, True, True, True, False]


@pytest.mark.parametrize("by_depth", [None, [0, 0.2, 0.4, 1]])
def test_cheap_approaches_exact_in_direction_and_size_as_the_learning_rate_falls(by_depth):
    errors = []
    for lr in (1e-3, 1e-4, 1e-6):
        look_ahead, weights, _ = scene(lr, by_depth=by_depth)
        exact, cheap = look_ahead.exact(weights), look_ahead.cheap()
        pairs = [(flat(exact[source]), flat(cheap[source])) for source in weights]
        errors.append(max((e - c).norm() / e.norm() for e, c in pairs))
    assert errors == sorted(errors, reverse=True)
    for e, c in pairs:
        assert cosine(e, c) > 0.999
        assert c.norm().item() == pytest.approx(e.norm().item(), rel=0.01)


@pytest.mark.parametrize("mode", ["exact", "cheap"])
@pytest.mark.parametrize("optimizer_name", ["sgd", "adamw"])
def test_look_ahead_leaves_weights_momentum_and_batch_norm_untouched(mode, optimizer_name):
    look_ahead, weights, optimizer = scene(0.05, optimizer_name)

    def everything():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        gradients = [parameter.grad for parameter in look_ahead.learner.parameters()]
        return copy_of_state(look_ahead.learner) | {"moments": flat(moments), "gradients": flat(gradients)}

    before = everything()
    found = look_ahead.exact(weights) if mode == "exact" else look_ahead.cheap()
    assert flat(found["merged"]).any()
    assert any("running_mean" in name for name in before)
    assert same_state(before, everything())


@pytest.mark.parametrize(
    ("name", "args"),
    [("mobilenetv3_small_050", {}), ("vit_tiny_patch16_224", {"depth": 4, "embed_dim": 24})],
)
def test_both_modes_work_through_hardsigmoid_and_attention(name, args):
    with seeded(0):
        student = build_network(NetworkSpec(name, 3, 32, args))
    make_twice_differentiable(student)
    look_ahead, weights, _ = scene(1e-9, student=student)
    assert cosine(flat(look_ahead.exact(weights)["merged"]), flat(look_ahead.cheap()["merged"])) > 0.99


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 1e-4), ("adamw", 1e-6)])
def test_cheap_holds_on_a_real_network_in_bf16(optimizer, lr):
    with seeded(0):
        student = adapt_layers(build_network(NetworkSpec("resnet18", 3, 32)))
    look_ahead, weights, _ = scene(lr, optimizer, student, torch.float32)
    exact, in_float, in_bf16 = (
        flat(slopes["merged"])
        for slopes in (
            look_ahead.exact(weights),
            look_ahead.cheap(),
            replace(look_ahead, dtype=torch.bfloat16).cheap(),
        )
    )
    assert cosine(exact, in_float) > 0.9 and cosine(in_float, in_bf16) > 0.98
