"""Stage 3: the student learns from labels and from frozen sources, as the meta-networks direct."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from fewdistill_core.batches import NO_LABEL, Batch
from fewdistill_core.errors import require, require_at_least
from fewdistill_core.images.reading import MAX_IMAGE_SIZE
from fewdistill_core.meta.guidance import Guidance
from fewdistill_core.meta.hypergradient import LookAhead, Phase, make_twice_differentiable
from fewdistill_core.meta.learner import BySource, ExternalMap, Learner, build_learner
from fewdistill_core.meta.lookahead import inner_optimizer
from fewdistill_core.meta.matching import PairChoice, transfer_loss
from fewdistill_core.meta.meta_networks import MetaNetworks, PairActivation, TransferWeights, uniform_weights
from fewdistill_core.networks import (
    BUILT_IN,
    Architecture,
    Network,
    Outputs,
    build_external,
    freeze,
    require_known,
    require_known_external,
)
from fewdistill_core.optimizers import JointOptimizer, OptimizerName, build_optimizer
from fewdistill_core.sources.probe import Probe, fit_probe
from fewdistill_core.sources.source import External, MergedTeachers, Source
from fewdistill_core.sources.view_cache import ViewCache
from fewdistill_core.sources.weighing import Weighing, pooled, soft_label_loss, weigh
from lightning_modules.stage import Classifier


class MetaDistiller(Classifier):
    """Trains the student on L_org + β L_de + γ L_wfm, and the meta-networks on the hypergradient."""

    section = "meta_distiller"
    kind = "student"

    def __init__(
        self,
        backbone: str = BUILT_IN,
        pretrained: bool = False,
        backbone_args: dict[str, Any] | None = None,
        start_from_teachers: bool = False,
        external: str | None = None,
        external_size: int | Literal["own", "student"] = "own",
        external_once: bool = False,
        external_pretrained: bool = True,
        external_map: ExternalMap = "own",
        beta: float = 1.0,
        gamma: float = 1.0,
        soft_labels: float = 0.0,
        temperature: float = 1.0,
        embedding: float = 0.0,
        remixes: int = 0,
        weigh_sources: bool = False,
        retire_teachers: bool = False,
        eta: int = 1,
        tc0: int = 1,
        tc1: int = 1,
        pairs: PairChoice = "all",
        pair_activation: PairActivation = "softmax",
        channel_ratio: float | None = 10.0,
        hypergradient: Literal["cheap", "exact", "off"] = "cheap",
        meta_every: int = 4,
        meta_lr: float = 1e-4,
        meta_weight_decay: float = 1e-4,
        optimizer: OptimizerName = "sgd",
        lr: float = 0.1,
        lr_by_depth: list[float] | None = None,
        lr_for_norms: float = 1.0,
        weight_decay: float = 1e-4,
        steps: int | None = 930,
        epochs: int | None = None,
        views: int = 0,
        cache_gb: float = 8.0,
    ) -> None:
        """
        Args:
            backbone: The student: small_resnet or a timm name.
            pretrained: Start the student from its published weights.
            backbone_args: Passed to the student's constructor.
            start_from_teachers: Start it from the mean of the teachers' weights instead.
            external: The strong network to learn from: a timm name, a Hugging Face repository, or a folder.
            external_size: Its input, in pixels; own, as it was published; or the student's.
            external_once: Run it once on each whole image, and not on every crop. gamma must then be 0.
            external_pretrained: Load the external network's published weights.
            external_map: Its linear map r is trained, left at its random start, or shared with the merged maps.
            beta: β, the weight of the merged maps' loss; 0 turns them off.
            gamma: γ, the weight of the external maps' loss; 0 turns them off.
            soft_labels: The weight of the loss on the teachers' and the external network's probabilities.
            temperature: Softens those probabilities.
            embedding: The weight of the loss on the external network's embedding.
            remixes: So many cropped and mixed images join the unlabelled ones, for the sources to label.
            weigh_sources: Scale the teachers' and the external network's losses by their held-out evidence.
            retire_teachers: Run them on the first steps only: a share equal to their trust.
            eta: η, the layers of each meta-network.
            tc0: Tc0, the look-ahead steps on the merged maps.
            tc1: Tc1, the look-ahead steps on the external network.
            pairs: all, same (depth), near (within one), or a list of [source depth, student depth] from 1.
            pair_activation: What ends g: a softmax over the pairs, scaled to a mean of 1, or ReLU6.
            channel_ratio: The most that one channel may weigh against another; null for no limit.
            hypergradient: cheap (first order), exact (through the look-ahead), or off (uniform weights).
            meta_every: Batches per update of the meta-networks.
            meta_lr: The learning rate of the meta-networks' Adam.
            meta_weight_decay: Its weight decay.
            optimizer: sgd (momentum 0.9) or adamw.
            lr: The student's peak learning rate.
            lr_by_depth: Shares of it, for the layers up to each feature map; 0 freezes. The head gets all.
            lr_for_norms: Multiplies that for their normalisation scales and biases.
            weight_decay: As the optimiser defines it.
            steps: Training steps.
            epochs: Passes over the images, in place of steps.
            views: Fixed views per image, on which the sources are recorded once; 0 runs them on every batch.
            cache_gb: The disk space for recorded views. Those that do not fit are computed live.
        """
        super().__init__(lr, steps, epochs, lr_by_depth, lr_for_norms)
        require_at_least(
            0, self.section, beta=beta, gamma=gamma, tc0=tc0, tc1=tc1, views=views, cache_gb=cache_gb
        )
        require_at_least(0, self.section, weight_decay=weight_decay, meta_lr=meta_lr)
        require_at_least(0, self.section, meta_weight_decay=meta_weight_decay)
        require_at_least(1, self.section, eta=eta, meta_every=meta_every)
        require_at_least(1.01, self.section, channel_ratio=channel_ratio)
        require_at_least(0, self.section, soft_labels=soft_labels, embedding=embedding, remixes=remixes)
        require_at_least(0.01, self.section, temperature=temperature)
        require(
            isinstance(external_size, str) or 8 <= external_size <= MAX_IMAGE_SIZE,
            f"meta_distiller.external_size is {external_size}; give own, student, or 8 to {MAX_IMAGE_SIZE}.",
        )
        require(
            not (external and external_once and gamma),
            "meta_distiller.external_once leaves no external maps of the crops. Set meta_distiller.gamma to 0.",
        )
        require_known(backbone)
        require_known_external(external or BUILT_IN)
        self.start_from_teachers, self.retire_teachers = start_from_teachers, retire_teachers
        self.weigh_sources = weigh_sources
        self.external_size, self.external_once, self.remixes = external_size, external_once, remixes
        self.soft_labels, self.temperature, self.embedding = soft_labels, temperature, embedding
        self.backbone, self.pretrained, self.backbone_args = backbone, pretrained, backbone_args or {}
        self.external, self.external_pretrained, self.external_map = external, external_pretrained, external_map
        self.beta, self.gamma, self.eta, self.tc0, self.tc1 = beta, gamma, eta, tc0, tc1
        self.pairs, self.pair_activation, self.channel_ratio = pairs, pair_activation, channel_ratio
        self.hypergradient, self.meta_every = hypergradient, meta_every
        self.meta_lr, self.meta_weight_decay = meta_lr, meta_weight_decay
        self.optimizer_name, self.weight_decay = optimizer, weight_decay
        self.views, self.cache_gb = views, cache_gb
        # Plain dicts keep frozen networks out of the checkpoint, the optimiser, DDP and `train()`.
        self.sources: dict[str, Source] = {}
        self.caches: dict[str, ViewCache] = {}
        self.probe: Probe | None = None
        self._once_retired: Guidance | None = None

    @property
    def needs_teachers(self) -> bool:
        return self.beta > 0 or self.soft_labels > 0 or self.start_from_teachers

    @property
    def needs_external(self) -> bool:
        """Its maps, that is."""
        return self.gamma > 0

    @property
    def needs_probe(self) -> bool:
        return "external" in self.sources and bool(self.soft_labels or self.embedding or self.weigh_sources)

    @property
    def sources_per_batch(self) -> list[str]:
        return [name for name in self.guidance.sources if not (name == "external" and self.external_once)]

    @property
    def external_network(self) -> Network | None:
        return cast(External, self.sources["external"]).network if "external" in self.sources else None

    @property
    def network(self) -> Network:  # type: ignore[override]
        return self.learner.student

    def build(
        self,
        classes: int,
        image_size: int,
        sample: Tensor,
        merged: MergedTeachers | None = None,
        network: Network | None = None,
        external: Network | None = None,
    ) -> Self:
        """Create the student and the external network from the settings, or adopt the ones given.

        `sample` holds training images, by which the external network's maps are standardised.
        """
        architecture = Architecture(self.backbone, classes, image_size, self.backbone_args)
        network = self._adopt_or_build(network, architecture, self.pretrained, self.start_from_teachers)
        self._adopt_sources(merged, external, image_size)
        self.guidance = self._guidance_by(Weighing.equal(list(self.sources)))
        shapes = {name: self.sources[name].shapes for name in self.guidance.scales}
        self.learner: Learner = build_learner(network, shapes, self.pairs, self.external_map)
        if self.embedding and "external" in self.sources:
            self.learner.embedding_map = nn.Linear(
                network.shapes[-1].channels, self.sources["external"].outputs
            )
        self.meta_networks = nn.ModuleDict(
            {
                name: MetaNetworks(
                    self.learner.pairs(name), shapes[name], self.eta, self.pair_activation, self.channel_ratio
                )
                for name in (phase.source for phase in self.guidance.phases)
            }
        )
        if self.hypergradient == "exact":
            make_twice_differentiable(network)
        self._sample = sample
        self._add_metrics(classes)
        return self

    def weigh(
        self,
        labels: Tensor,
        embeddings: Tensor | None = None,
        out_of_bag: Tensor | None = None,
        groups: Tensor | None = None,
        counted: Tensor | None = None,
    ) -> None:
        """Fit the external network's classifier, and weigh the sources if the settings say so.

        Args:
            labels: Of the training images.
            embeddings: The external network's, of those images and, for `external_once`, the unlabelled
                and the remixes.
            out_of_bag: The teachers' out-of-bag log probabilities for them, NaN where there are none.
            groups: Images with one number are held out together.
            counted: The positions of the images that count, one of each set of copies.
        """
        counted = torch.arange(len(labels)) if counted is None else counted
        labels, groups = labels[counted], None if groups is None else groups[counted]
        held_out = {"merged": None if out_of_bag is None else out_of_bag[counted]}
        if embeddings is not None:
            labelled, widths = embeddings[counted], cast(External, self.sources["external"]).widths
            self.probe, held_out["external"] = fit_probe(labelled, labels, self.classes, widths, groups)
            self._embeddings = embeddings
        if self.weigh_sources and self.sources:
            found = {name: logits for name in self.sources if (logits := held_out.get(name)) is not None}
            require(found.keys() == self.sources.keys(), "weigh_sources needs evidence on every source.")
            self.guidance = self._guidance_by(weigh(found, labels))
            if self.retire_teachers and len(self.guidance.sources) > 1:
                self._once_retired = self._guidance_by(weigh({"external": found["external"]}, labels))

    def share_of_steps(self, source: str) -> float:
        """The source is run on this share of the steps, from the first."""
        trust = self.guidance.weighing.trust[source]
        return trust if source == "merged" and self._once_retired else float(trust > 0)

    def on_train_start(self) -> None:
        super().on_train_start()
        require(
            self.probe or not self.needs_probe,
            "The external network has no classifier yet. Call `weigh` with its embeddings before fitting.",
        )
        self.probe = self.probe and self.probe.to(self.device)

    def on_fit_start(self) -> None:
        for source in self.sources.values():
            source.prepare(self.device, self.compute_dtype, self._sample)

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> Tensor:
        images, labels = batch[:2]
        guidance = self._guidance_now()
        sources = {name: self.source_outputs(name, batch) for name in guidance.sources}
        targets = {name: sources[name].maps for name in guidance.scales}
        self._is_meta_step = bool(guidance.phases) and (self.global_step + 1) % self.meta_every == 0
        with torch.set_grad_enabled(self._is_meta_step):
            transfer = {name: self.transfer_weights(name, maps) for name, maps in targets.items()}
            weights = {name: found.combined() for name, found in transfer.items()}

        outputs, errors = self.learner(images, targets)
        losses = {"label_loss": F.cross_entropy(outputs.logits, labels, ignore_index=NO_LABEL)}
        for name, scale in guidance.scales.items():
            losses[f"{name}_loss"] = scale * transfer_loss(errors[name], [a.detach() for a in weights[name]])
        losses |= self._output_losses(outputs, sources, guidance.weighing)
        losses |= self.extra_losses(batch, outputs, sources)
        loss = torch.stack(list(losses.values())).sum()
        if self.is_logging_step:
            # Lightning would go on reporting a retired source's last loss.
            idle = {f"{name}_loss": loss.new_zeros(()) for name in self.guidance.scales}
            self.log_step({"loss": loss, **idle, **losses})
            self._log_pair_weights(transfer)

        if self._is_meta_step:
            hypergradient = self._hypergradient(guidance.phases, batch, targets, weights, losses["label_loss"])
            # The gradient of (a * h).sum() in φ is the hypergradient, averaged by DDP and scaled like the rest.
            carrier = sum(
                (a * h).sum() for s in hypergradient for a, h in zip(weights[s], hypergradient[s], strict=True)
            )
            loss = loss + (carrier - carrier.detach())  # type: ignore[union-attr]
        if self.trainer.world_size > 1:  # DDP wants a gradient for every parameter on every step, even of zero
            helpers = (self.meta_networks, self.learner.matchings, self.learner.embedding_map or nn.Identity())
            loss = loss + 0 * sum(p.sum() for helper in helpers for p in helper.parameters())
        return loss

    def extra_losses(
        self, batch: Sequence[Any], student: Outputs, sources: Mapping[str, Outputs]
    ) -> dict[str, Tensor]:
        """Further named terms of the student's loss; a subclass adds its own."""
        return {}

    def transfer_weights(self, source: str, maps: Sequence[Tensor]) -> TransferWeights:
        if source in self.meta_networks:
            return self.meta_networks[source](maps)
        return uniform_weights(self.learner.pairs(source), maps)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if not self._is_meta_step:
            self.meta_networks.zero_grad()  # Adam passes over a parameter with no gradient

    def configure_optimizers(self) -> Optimizer:
        theta = self.learner.trainable().values()
        parts = [build_optimizer(self.optimizer_name, theta, self.lr, self.weight_decay, self._shares)]
        if self.meta_networks:
            phi = self.meta_networks.parameters()
            parts.append(torch.optim.Adam(phi, self.meta_lr, weight_decay=self.meta_weight_decay, fused=True))
        self._student_optimizer = parts[0]
        return JointOptimizer(*parts)

    def likely_cause(self) -> str:
        weights = {"merged": f"beta ({self.beta:g})", "external": f"gamma ({self.gamma:g})"}
        others = [weights[name] for name in self.guidance.scales]
        others += [f"meta_lr ({self.meta_lr:g})"] * bool(self.guidance.phases)
        return super().likely_cause() + (f" Failing that, lower {' or '.join(others)}." if others else "")

    @torch.no_grad()
    def source_outputs(self, name: str, batch: Sequence[Any]) -> Outputs:
        cache = self.caches.get(name)
        if name == "external" and self.external_once:
            outputs = Outputs(self._embeddings[cast(Batch, batch).indices].to(self.device), [])
        elif cache and isinstance(batch, Batch) and batch.view is not None and batch.view in cache.views:
            outputs = cache.read(batch.view, batch.indices, self.device)
        else:
            outputs = self.sources[name](batch[0])
        return Outputs(outputs.logits.float(), [m.to(self.compute_dtype) for m in outputs.maps])

    def _adopt_sources(self, merged: MergedTeachers | None, external: Network | None, image_size: int) -> None:
        require(
            merged or not self.beta,
            "meta_distiller.beta is above 0, but there are no teachers. Add them, or set it to 0.",
        )
        if merged and (self.beta or self.soft_labels):
            self.sources["merged"] = merged
        if self.needs_external or self.soft_labels or self.embedding:
            if external is None and self.external:
                sizes: dict[int | str, int | None] = {"own": None, "student": image_size}
                size = sizes.get(self.external_size, cast(int, self.external_size))
                external = build_external(self.external, size, self.external_pretrained)
            if external is not None:
                self.sources["external"] = External(freeze(external), self.needs_external)
        require(
            self.sources or not self.soft_labels,
            "meta_distiller.soft_labels is above 0, but there are no teachers and no external network.",
        )

    def _guidance_by(self, weighing: Weighing) -> Guidance:
        asked = [Phase("merged", self.tc0, self.beta), Phase("external", self.tc1, self.gamma)]
        return Guidance.of(weighing, asked, self.hypergradient != "off")

    def _guidance_now(self) -> Guidance:
        if self._once_retired and self.global_step >= self.share_of_steps("merged") * self.total_steps:
            return self._once_retired
        return self.guidance

    def _output_losses(
        self, student: Outputs, sources: Mapping[str, Outputs], weighing: Weighing
    ) -> dict[str, Tensor]:
        losses, logits = {}, {name: outputs.logits for name, outputs in sources.items()}
        if self.probe and "external" in logits:
            embeddings, logits["external"] = logits["external"], self.probe(logits["external"])
            if self.learner.embedding_map:
                predicted = self.learner.embedding_map(student.maps[-1].mean((2, 3)))
                error = F.mse_loss(self.probe.read_from(predicted).float(), self.probe.standardised(embeddings))
                losses["embedding_loss"] = self.embedding * weighing.trust["external"] * error
        if self.soft_labels:
            target = pooled(logits, weighing.weights)
            losses["soft_label_loss"] = self.soft_labels * soft_label_loss(
                student.logits, target, self.temperature
            )
        return losses

    def _hypergradient(
        self,
        phases: Sequence[Phase],
        batch: Sequence[Any],
        targets: BySource,
        weights: BySource,
        label_loss: Tensor,
    ) -> BySource:
        # Outside the GradScaler's reach fp16 gradients underflow, so the look-ahead runs in float32 there.
        is_fp16 = self.compute_dtype == torch.float16
        dtype = torch.float32 if is_fp16 else self.compute_dtype
        optimizer = inner_optimizer(self._student_optimizer, list(self.learner.trainable().values()))
        look_ahead = LookAhead(self.learner, optimizer, phases, batch[0], batch[1], targets, dtype)
        with torch.autocast(self.device.type, enabled=False):
            if self.hypergradient == "exact":
                return look_ahead.exact(weights)
            return look_ahead.cheap(None if is_fp16 else label_loss)

    def _log_pair_weights(self, transfer: Mapping[str, TransferWeights]) -> None:
        for name in filter(self.meta_networks.__contains__, transfer):
            pairs = zip(self.learner.pairs(name), transfer[name].pairs.mean(0), strict=True)
            self.log_step({f"lambda_{name}_{m + 1}_{n + 1}": strength for (m, n), strength in pairs})
