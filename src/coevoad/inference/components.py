"""Connected components of an anomaly map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from coevoad.preprocessing.resize import resize_map_array
from coevoad.preprocessing.tiling import Box

MAX_REGION_COUNT = 100
_MAX_UPSAMPLING = 4  # Outlines are traced at up to this multiple of the map's resolution.
_CLASS_WEIGHT_SHARPNESS = 4


@dataclass(frozen=True)
class ConnectedComponent:
    """`box` and `area` are in the image's pixels. `y` and `x` are its cells, as fractions of the image."""

    box: Box
    area: int
    y: np.ndarray
    x: np.ndarray
    values: np.ndarray

    @property
    def score(self) -> float:
        return float(self.values.max())

    def select_class(self, class_maps: Mapping[str, np.ndarray]) -> tuple[str, float]:
        """Return the class whose map, of any resolution, is highest on this component, and that value."""
        # The most anomalous cells decide: those around them show mostly normal material.
        weights = special.softmax(_CLASS_WEIGHT_SHARPNESS * special.logit(self.values.clip(1e-6, 1 - 1e-6)))
        values = {
            name: float(plane[(self.y * plane.shape[0]).astype(int), (self.x * plane.shape[1]).astype(int)] @ weights)
            for name, plane in class_maps.items()
        }
        return max(values.items(), key=lambda item: item[1])

    def select_crop(self, crop_boxes: Sequence[Box], image_size: tuple[int, int]) -> int | None:
        """Return the index of the crop that shows this component's peak nearest its center, if any shows it."""
        x, y = self.x[self.values.argmax()] * image_size[0], self.y[self.values.argmax()] * image_size[1]
        offsets = {
            index: np.hypot(2 * x - left - right, 2 * y - top - bottom) / (right - left)
            for index, (left, top, right, bottom) in enumerate(crop_boxes)
            if left <= x <= right and top <= y <= bottom
        }
        return min(offsets, key=offsets.__getitem__, default=None)


def find_components(anomaly_map: np.ndarray, threshold: float, image_size: tuple[int, int]) -> list[ConnectedComponent]:
    """Return the 8-connected components at or above `threshold`, highest first."""
    width = min(image_size[0], _MAX_UPSAMPLING * anomaly_map.shape[1])
    height = min(image_size[1], _MAX_UPSAMPLING * anomaly_map.shape[0])
    anomaly_map = resize_map_array(anomaly_map, width, height)
    scale_x, scale_y = image_size[0] / width, image_size[1] / height
    labels, _ = ndimage.label(anomaly_map >= threshold, np.ones((3, 3), bool))
    components = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        y, x = np.nonzero(labels[rows, columns] == label)
        y, x = y + rows.start, x + columns.start
        left, right = round(columns.start * scale_x), round(columns.stop * scale_x)
        top, bottom = round(rows.start * scale_y), round(rows.stop * scale_y)
        area, centers = round(len(y) * scale_x * scale_y), ((y + 0.5) / height, (x + 0.5) / width)
        components.append(ConnectedComponent((left, top, right, bottom), area, *centers, anomaly_map[y, x]))
    return sorted(components, key=lambda component: -component.score)[:MAX_REGION_COUNT]
