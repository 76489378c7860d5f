"""The nuScenes object classes."""

from collections.abc import Sequence

TRACKING_CLASSES = ("car", "truck", "bus", "trailer", "pedestrian", "motorcycle", "bicycle")
DETECTION_CLASSES = (*TRACKING_CLASSES, "construction_vehicle", "barrier", "traffic_cone")

ATTRIBUTES = (
    "vehicle.moving",
    "vehicle.parked",
    "vehicle.stopped",
    "cycle.with_rider",
    "cycle.without_rider",
    "pedestrian.moving",
    "pedestrian.standing",
    "pedestrian.sitting_lying_down",
)

CLASS_OF_CATEGORY = {
    "vehicle.car": "car",
    "vehicle.truck": "truck",
    "vehicle.bus.rigid": "bus",
    "vehicle.bus.bendy": "bus",
    "vehicle.trailer": "trailer",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.police_officer": "pedestrian",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.bicycle": "bicycle",
    "vehicle.construction": "construction_vehicle",
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
}


def tracked_among(names: Sequence[str]) -> tuple[str, ...]:
    """The classes that are tracked: of nuScenes' names those that its benchmark tracks, of any others all."""
    spellings = {name.casefold(): name for name in names}
    tracked = tuple(spellings[name] for name in TRACKING_CLASSES if name in spellings)
    return tracked if tracked and set(spellings) <= set(DETECTION_CLASSES) else tuple(names)
