"""The default network for tables: a perceptron on embeddings of numbers, categories and words.

A number comes as its piecewise-linear code, as waves of its rank whose frequencies are learned
(Gorishniy and others, 2022), and as itself. That last also goes straight to the output, since a
perceptron is slow to learn a straight line through a long tail.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from forebay.data.tables.schema import TableSpec

_DROPOUT = 0.1
_EMBEDDING_WIDTH, _EMBEDDING_DROPOUT = 16, 0.25
_MOST_WAVES, _MOST_WAVES_IN_ALL, _FREQUENCY, _AMPLITUDE = 8, 512, 2.0, 0.35
_CODE_SCALE = 1.5
_CLIPPED_AT, _MOST_DEVIATIONS = 3, 30


class TableNetwork(nn.Module):
    """A perceptron for rows as `Expander.of(spec, embeds=True)` makes them."""

    def __init__(self, spec: TableSpec, outputs: int, hidden: list[int]) -> None:
        super().__init__()
        inputs = spec.features.inputs
        numbers = [np.array(feature.numbers) for feature in inputs if feature.type == "piecewise"]
        looked_up = [feature for feature in inputs if spec.embedded(feature)]
        centres, scales = [np.empty(0)], [np.empty(0)]
        for feature in (feature for feature in inputs if not spec.embedded(feature)):
            width, is_code = spec.width(feature), feature.type == "piecewise"
            centres.append((1 - (np.arange(width) + 0.5) / width) * is_code)
            scales.append(np.full(width, _CODE_SCALE * width**-0.25 if is_code else 1))
        self._parts = [sum(map(len, centres)), len(numbers), *(f.stored_width for f in looked_up)]
        self.centres = self._constant(np.concatenate(centres))
        self.scales = self._constant(np.concatenate(scales))
        self.boundaries = self._constant(np.concatenate([[], *map(_standardised, numbers), [0]]))
        self.pieces = self._constant(np.array([len(edges) - 1 for edges in numbers]))
        self.firsts = self._constant(np.cumsum([0, *map(len, numbers)])[:-1], torch.int64)

        waves = min(_MOST_WAVES, _MOST_WAVES_IN_ALL // max(len(numbers), 1))
        self.frequencies = nn.Parameter(torch.randn(len(numbers), waves) * _FREQUENCY)
        self.phases = nn.Parameter(torch.rand(len(numbers), waves) * math.tau)
        self.slopes = nn.Parameter(torch.zeros(len(numbers), outputs))
        # What starts at zero stays there for a value that training never saw.
        self.embeddings = nn.ParameterList(
            torch.zeros(spec.embedded(feature), _EMBEDDING_WIDTH) for feature in looked_up
        )
        width = self._parts[0] + len(numbers) * (1 + waves) + _EMBEDDING_WIDTH * len(looked_up)
        layers: list[nn.Module] = []
        for units in hidden:
            layers += nn.Linear(width, units), nn.SiLU(), nn.Dropout(_DROPOUT)
            width = units
        self.layers = nn.Sequential(*layers, nn.Linear(width, outputs))

    @staticmethod
    def _constant(values: object, dtype: torch.dtype = torch.float32) -> Tensor:
        return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        wide, positions, *rows = x.split(self._parts, 1)
        below = positions.long() + self.firsts
        values = self.boundaries[below].lerp(self.boundaries[below + 1], positions.frac())
        angles = (positions * (math.tau / self.pieces))[:, :, None] * self.frequencies + self.phases
        parts = [
            (wide - self.centres) * self.scales,
            values * (1 + (values / _CLIPPED_AT).square()).rsqrt(),
            angles.cos().flatten(1) * _AMPLITUDE,
            *map(self._embedded, rows, self.embeddings),
        ]
        scores: Tensor = self.layers(torch.cat(parts, 1)) + values @ self.slopes
        return scores

    def _embedded(self, rows: Tensor, embedding: Tensor) -> Tensor:
        """Several rows are the words of a text, where 0 stands for none."""
        present = (rows > 0).float() if rows.shape[1] > 1 else torch.ones_like(rows)
        shares = functional.dropout(present, _EMBEDDING_DROPOUT, self.training)
        shares = shares * present.sum(1, keepdim=True).clamp(min=1).rsqrt()
        return (functional.embedding(rows.long(), embedding) * shares[:, :, None]).sum(1)


def _standardised(boundaries: np.ndarray) -> np.ndarray:
    """Standardise quantiles. Without the two ends, they have about the spread of the values."""
    inner = boundaries[1:-1] if len(boundaries) > 4 else boundaries
    spread = max(inner.std(), np.ptp(boundaries) / _MOST_DEVIATIONS)
    return (boundaries - np.median(inner)) / spread  # type: ignore[no-any-return]
