import numpy as np

from cilcore.learn.parts import Candidates, scenario


@scenario("class", part_of_engine=True)
def select_new_classes(candidates: Candidates) -> np.ndarray:
    """Class-incremental: each task has the images of its new classes."""
    return candidates.labels >= candidates.task.new.start


@scenario("domain", part_of_engine=True, repeats_classes=True)
def select_domain(candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """Domain-incremental: each task has the images of all classes in one domain."""
    return candidates.domains == candidates.domain, candidates.evaluation_domains == candidates.domain
