"""What to evict, decided from a trace, the limits and a cost model. It touches no tensor."""

from retape.saved.plan.planner import Demand, Move, Planner, comfortable_room

__all__ = ["Demand", "Move", "Planner", "comfortable_room"]
