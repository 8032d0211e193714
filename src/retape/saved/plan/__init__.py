"""What to evict, decided from a trace, the limits and a cost model. It touches no tensor."""

from retape.saved.plan.planner import Moment, Move, Planner
from retape.saved.plan.room import comfortable_room

__all__ = ["Moment", "Move", "Planner", "comfortable_room"]
