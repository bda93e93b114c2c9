"""Blockwise Parallel Decoding's fine-tuned variant, in which the verifier's decoder learns along with the heads."""

from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from seqdraft.bundle.drafters import DrafterConfig
from seqdraft.bundle.folder import Bundle
from seqdraft.errors import SeqdraftError
from seqdraft.training.corpus import Corpus, Minibatch
from seqdraft.training.kinds import Blockwise

TEMPERATURE = 0.25  # below 1, since greedy decoding needs only the best token to stay the same


class FineTuned(Blockwise):
    """The encoder, the embeddings and the LM head stay frozen, so the drafter's copies of them stay valid."""

    def __init__(
        self, config: DrafterConfig, bundle: Bundle, corpus: Corpus, generator: torch.Generator, start: int
    ) -> None:
        """`start` is the verifier's start token."""
        super().__init__(config, bundle, corpus, generator)
        # The usual rate suits a width of 512. A narrower layer needs larger steps to change its output as much.
        self.pretrained_rate *= min(5.0, 512 / self.verifier.width)
        origin, self._first = bundle.manifest.origin, start
        source = {"revision": origin.revision, "trust_remote_code": False}
        try:
            model = transformers.AutoModelForSeq2SeqLM.from_pretrained(origin.model, dtype=torch.float32, **source)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(origin.model, **source)
        except (OSError, ValueError, ImportError) as error:
            raise SeqdraftError(
                f"Fine-tuning needs the checkpoint that the bundle came from, but transformers cannot load "
                f"{origin.model} ({str(error).strip().splitlines()[0]}). Export the bundle again from where it is now."
            ) from error
        self._model = model.to(self.device).eval().requires_grad_(False)
        frozen = {id(weight) for weight in model.get_output_embeddings().parameters()}
        for name, weight in model.get_decoder().named_parameters():
            if id(weight) not in frozen and "embed_" not in name:
                self.weights[f"verifier.{name}"] = weight.requires_grad_(True)
        with torch.no_grad():
            batch = corpus.sample(256)
            distilled, own = batch.states[batch.valid], self.refreshed(batch).states[batch.valid]
        if own.shape != distilled.shape or (own - distilled).norm() > 0.15 * distilled.norm():
            raise SeqdraftError(f"{origin.model} has changed since the bundle was made from it. Export it again.")

    def refreshed(self, batch: Minibatch) -> Minibatch:
        decoded = self._model.get_decoder()(
            input_ids=functional.pad(batch.target[:, :-1], (1, 0), value=self._first),
            encoder_hidden_states=batch.memory,
            encoder_attention_mask=batch.inside.long(),
            use_cache=False,
        )
        return batch._replace(states=decoded.last_hidden_state)

    def loss(self, batch: Minibatch, progress: float) -> Tensor:
        """The decoder is trained towards the original's distributions, so that only the heads' loss moves it.

        With the original's tokens as labels, the decoder would learn to lean on earlier tokens, and its own output
        would drift.
        """
        tuned = self.refreshed(batch)
        scores, original = (self._scores(states[batch.valid]) for states in (tuned.states, batch.states))
        drift = functional.kl_div(scores, original, reduction="batchmean", log_target=True)
        return drift + self.heads_loss(tuned, batch.states)

    def _scores(self, states: Tensor) -> Tensor:
        """[tokens, width] -> sharpened log-probabilities [tokens, vocabulary]"""
        logits = self._model.get_output_embeddings()(states * self.verifier.output_scale)
        return torch.log_softmax((logits + getattr(self._model, "final_logits_bias", 0)) / TEMPERATURE, 1)

    def save_verifier(self, folder: Path) -> None:
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
