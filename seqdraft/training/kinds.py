"""The three kinds of drafter in torch. export/graphs/drafters.py computes the same."""

import torch
from torch import Tensor
from torch.nn import functional

from seqdraft.training.corpus import Minibatch
from seqdraft.training.network import EncodedSources, Network

POSITION_DECAY = (
    0.7  # a drafted token counts only if all before it are right, so each position's loss is weighted by this
)
GLANCE = 0.3  # glancing training (GLAT): the share of nar's mistakes that is revealed at first
GLANCE_UNTIL = 0.4  # the progress at which that share has fallen to nothing


class Autoregressive(Network):
    """A small decoder. The token that a step starts from also carries the verifier's state that chose it."""

    def loss(self, batch: Minibatch, progress: float) -> Tensor:
        source = self.read(batch)
        hidden = self._hidden(batch, source, self.random(*batch.target.shape) < 0.25)
        losses = self.negative_log_likelihood(
            self.probabilities(hidden, source, self.head()), batch.source, batch.target
        )
        return _mean(losses + self.state_error(hidden, batch.states), batch.valid)

    def propose(self, batch: Minibatch, source: EncodedSources, newest: Tensor, count: int) -> Tensor:
        # Teacher forcing: while a draft is right, reading the target is the same as reading the draft.
        hidden = self._hidden(batch, source, newest)
        places = (_last(newest)[:, None] + torch.arange(count, device=self.device)).clamp(max=newest.shape[1] - 1)
        return self.probabilities(_take(hidden, places), source, self.head())

    def _hidden(self, batch: Minibatch, source: EncodedSources, newest: Tensor) -> Tensor:
        positions = torch.arange(newest.shape[1], device=self.device)[None]
        x = self.embed_inputs(batch) + self.from_states(batch, newest)
        return _decode(self, x, positions, positions[:, None] <= positions[..., None], source)


class NonAutoregressive(Network):
    """The same decoder, with masks after the newest token that see the prefix and each other.

    The prefix is causal, so it can be cached, and one pass over a target trains several blocks of masks.
    """

    def loss(self, batch: Minibatch, progress: float) -> Tensor:
        (rows, length), source, head = batch.target.shape, self.read(batch), self.head()
        # Lengths vary so that any k works later, and short ones, which matter more, come more often.
        masks = 1 + int(float(self.random(1)) ** 1.5 * (self.config.block - 1))
        order = torch.where(batch.valid, self.random(rows, length), 2.0).argsort(1)
        starts = order[:, : -(-length // max(3, masks + 1))]  # [batch, blocks]
        newest = (self.random(rows, length) < 0.15).scatter(1, starts, True)
        ahead = torch.arange(1, masks + 1, device=self.device)
        places = (starts[..., None] + ahead).flatten(1)
        inside = places < batch.valid.sum(1, keepdim=True)
        places = places.clamp(max=length - 1)
        wanted, revealed = batch.target.gather(1, places), None
        if (share := GLANCE * (1 - progress / GLANCE_UNTIL)) > 0:
            with torch.no_grad():
                hidden = self._hidden(batch, source, newest, starts, masks)[:, length:]
                wrong = (self.choose(self.probabilities(hidden, source, head), batch.source)[0] != wanted) & inside
            chance = share * wrong.unflatten(1, (-1, masks)).float().mean(2).repeat_interleave(masks, 1)
            shown = (self.random(*wanted.shape) < chance) & inside
            revealed, inside = self.embed(wanted) * shown[..., None], inside & ~shown
        hidden = self._hidden(batch, source, newest, starts, masks, revealed)
        losses = self.negative_log_likelihood(
            self.probabilities(hidden, source, head), batch.source, torch.cat([batch.target, wanted], 1)
        )
        losses = losses + self.state_error(hidden, torch.cat([batch.states, _take(batch.states, places)], 1))
        return _mean(
            losses, torch.cat([batch.valid, inside * (POSITION_DECAY ** (ahead - 1)).repeat(starts.shape[1])], 1)
        )

    def propose(self, batch: Minibatch, source: EncodedSources, newest: Tensor, count: int) -> Tensor:
        starts, length = _last(newest)[:, None], newest.shape[1]
        hidden = self._hidden(batch, source, newest, starts, min(count, self.config.block) - 1)
        return self.probabilities(torch.cat([_take(hidden, starts), hidden[:, length:]], 1), source, self.head())

    def _hidden(
        self,
        batch: Minibatch,
        source: EncodedSources,
        newest: Tensor,
        starts: Tensor,
        masks: int,
        revealed: Tensor | None = None,
    ) -> Tensor:
        """The target's places, then a block of masks for each of `starts`. -> [batch, target + all masks, width]"""
        (rows, length), blocks = newest.shape, starts.shape[1]
        states = self.from_states(batch, newest)
        x = (_take(states, starts)[:, :, None] + self.weights["embedding.own"][1 : masks + 1]).flatten(1, 2)
        x = torch.cat([self.embed_inputs(batch) + states, x if revealed is None else x + revealed], 1)
        prefix = torch.arange(length, device=self.device).expand(rows, -1)
        ahead = torch.arange(1, masks + 1, device=self.device)
        positions = torch.cat([prefix, (starts[..., None] + ahead).flatten(1)], 1)
        # The last real token that each position attends to.
        known = torch.cat([prefix, starts.repeat_interleave(masks, 1)], 1)
        block = functional.pad(torch.arange(blocks, device=self.device).repeat_interleave(masks), (length, 0), value=-1)
        visible = torch.where(block < 0, positions[:, None] <= known[..., None], block == block[:, None])
        return _decode(self, x, positions, visible, source)


class Blockwise(Network):
    """One feed-forward layer on the verifier's state and the token that it chose, with an output for each place."""

    def loss(self, batch: Minibatch, progress: float) -> Tensor:
        return self.heads_loss(batch, batch.states)

    def heads_loss(self, batch: Minibatch, states: Tensor) -> Tensor:
        """From the batch's states, the heads learn to predict its later tokens and `states` [batch, target, width]."""
        source, head, (rows, length) = self.read(batch), self.head(), batch.target.shape
        inner, residual = self._inner(batch, batch.valid)
        total = residual.new_zeros(())
        outputs = self.weights["heads.out.weight"].split(self.config.width)
        for ahead, weight in enumerate(outputs[:length]):
            # A head that matters less is trained on fewer rows, rather than at a smaller weight.
            count, end = max(1, round(rows * 0.55**ahead)), length - ahead
            part = batch.rows(slice(count))
            hidden = self._normed(functional.linear(inner[:count, :end], weight) + residual[:count, :end])
            probabilities = self.probabilities(hidden, source.rows(slice(count)), head)
            losses = self.negative_log_likelihood(probabilities, part.source, part.target[:, ahead:])
            losses = losses + self.state_error(hidden, states[:count, ahead:])
            total = total + (losses * part.valid[:, ahead:]).sum()
        return total / batch.valid.sum() / 2

    def propose(self, batch: Minibatch, source: EncodedSources, newest: Tensor, count: int) -> Tensor:
        # The heads see only the newest token and its state, so the rest of a long target is left out.
        starts = _last(newest)[:, None]
        pair = (starts - 1).clamp(min=0).expand(-1, 2)
        near = batch._replace(target=batch.target.gather(1, pair), states=_take(batch.states, pair))
        inner, residual = (_take(part, starts.clamp(max=1)) for part in self._inner(near, torch.ones_like(pair) > 0))
        x = self.layers.linear(inner, "heads.out").view(len(inner), self.config.block, -1)[:, :count]
        return self.probabilities(self._normed(x + residual), source, self.head())

    def _inner(self, batch: Minibatch, where: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's activations and its residual, each [batch, target, ...]."""
        tokens = self.embed_inputs(batch)
        inner = self.from_states(batch, where, "heads.state") + self.layers.linear(tokens, "heads.token")
        return self.layers.activate(inner), tokens + self.from_states(batch, where)

    def _normed(self, x: Tensor) -> Tensor:
        return self.layers.norm(x, "decoder.final_norm")


@torch.no_grad()
def count_steps(network: Network, batch: Minibatch, block_size: int, prompt_length: int = 0) -> Tensor:
    """The verifier calls [batch] that the loop would make for these targets with exact acceptance."""
    lengths, newest = batch.valid.sum(1), torch.zeros_like(batch.valid)
    done, steps = torch.full_like(lengths, prompt_length), torch.zeros_like(lengths)
    source = network.read(batch)
    while len(going := (done < lengths).nonzero()[:, 0]):
        newest[going, done[going]] = True
        part = batch.rows(going)
        drafts, _ = network.choose(network.propose(part, source.rows(going), newest[going], block_size), part.source)
        places = done[going, None] + torch.arange(drafts.shape[1], device=done.device)
        right = drafts == part.target.gather(1, places.clamp(max=newest.shape[1] - 1))
        done[going] += 1 + right.long().cumprod(1).sum(1)
        steps[going] += 1
    return steps


def _decode(network: Network, x: Tensor, positions: Tensor, visible: Tensor, source: EncodedSources) -> Tensor:
    layers = network.layers
    x, mask = layers.placed(x, positions), layers.mask(visible, positions)
    for layer, projected in enumerate(source.projected):
        x = layers.cross_attention(layers.self_attention(x, layer, mask), layer, source.mask[:, None], projected)
        x = layers.feed_forward(x, layer)
    return layers.norm(x, "decoder.final_norm")


def _last(marks: Tensor) -> Tensor:
    """[batch, length] booleans -> the index of each row's last true value"""
    return (marks * torch.arange(marks.shape[1], device=marks.device)).amax(1)


def _take(x: Tensor, places: Tensor) -> Tensor:
    """[batch, length, width] at `places` [batch, count]"""
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))


def _mean(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses * weights).sum() / weights.sum()
