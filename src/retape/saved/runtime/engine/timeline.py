"""A figure over the course of a step, in a bounded number of points."""

_POINTS = 512


class Timeline:
    def __init__(self) -> None:
        self.points: list[tuple[int, bool]] = []
        """Bytes, and whether that was in backward."""
        self._stride, self._ticks = 1, 0

    def add(self, nbytes: int, backward: bool) -> None:
        """When the timeline is full, halve its resolution and keep the peaks."""
        points = self.points
        if self._ticks % self._stride == 0:
            points.append((nbytes, backward))
            if len(points) > _POINTS:
                pairs = zip(points[:-1:2], points[1::2], strict=False)
                points[:] = [*(max(pair) for pair in pairs), points[-1]]
                self._stride, self._ticks = self._stride * 2, 0
        elif nbytes > points[-1][0]:
            points[-1] = nbytes, backward
        self._ticks += 1
