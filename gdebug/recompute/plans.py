"""What all planners do with plans and their prices."""

from collections.abc import Sequence

from gdebug.backend.planner import Occurrence, Plan, Point


def switched(plan: Plan, occurrences: Sequence[Occurrence], count: int) -> Plan:
    """With the first `count` on (-1: all), which lower the peak most, and the others off."""
    count = len(occurrences) if count == -1 else count
    plan = plan.difference(*(occurrence.owns for occurrence in occurrences[count:]))
    return plan.union(*(occurrence.needs for occurrence in occurrences[:count]))


def undominated(points: Sequence[Point]) -> list[Point]:
    found: list[Point] = []
    for point in sorted(points, key=lambda point: (point.extra_flops, point.peak_bytes)):
        if not found or point.peak_bytes < found[-1].peak_bytes:
            found.append(point)
    return found
