"""Run on several ranks: batches of tokens give the step and the results of each sample alone."""

import pytest
import test_token_batches as alone
import torch

import forebay as fb
from forebay import hf


def main():
    for name in "all.fb", "one.fb":  # With one sample, the second rank gets an empty batch.
        data = fb.open(name)
        del alone.SAMPLES[len(data) :]
        for number, rule in enumerate(alone.RULES):
            torch.manual_seed(0)
            loss, wanted = alone.stepped(model := alone.gpt())
            after = pytest.approx(alone.loss_alone(wanted).item(), rel=1e-5)
            loader = fb.Loader(data, shuffle=True, **rule)
            options = {"epochs": 1, "accumulate": len(loader), "output": f"{name}-{number}"}
            optimizer = torch.optim.SGD(model.parameters(), 1)
            result = fb.fit(model, loader, fb.Loader(data, **rule), optimizer=optimizer, **options)
            alone.assert_same_weights(model, wanted)
            assert result.samples == result.metrics["samples"] == len(data)
            assert result.metrics["loss"] == after

            torch.manual_seed(0)
            model, loader = alone.gpt(), fb.Loader(data, shuffle=True, **rule)
            args = alone.settings("trainer", gradient_accumulation_steps=len(loader))
            trainer = hf.Trainer(model, args, train_dataset=loader)
            assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)
            alone.assert_same_weights(model, wanted)
            output = trainer.predict(loader)
            assert output.metrics["test_loss"] == after
            for row, logits in zip(output.predictions, alone.logits_alone(wanted), strict=True):
                torch.testing.assert_close(torch.tensor(row[: len(logits)]), logits)


if __name__ == "__main__":
    main()
