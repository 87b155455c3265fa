from itertools import chain

import pytest

from gpuwatch.model.time import HOUR, MINUTE, SECOND
from gpuwatch.sim.fleet import Fleet
from gpuwatch.sim.sensors import FULL
from tests.scenarios.judge import analyze, judge
from tests.scenarios.scenario import stage
from tests.scenarios.stories import STORIES


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("story", STORIES)
def test_findings_and_hours_match_the_truth(story, seed):
    scenario = stage(story, seed)
    verdict, wrong_hours = scenario.play()
    assert verdict.problems + wrong_hours == [], scenario


@pytest.mark.parametrize("step", [30 * SECOND, MINUTE])
def test_nothing_flaps_in_half_a_day(step):
    """Every story at once, each on a node of its own, for long enough that rare runs of samples turn up."""
    stories = [story for story in STORIES.values() if story.most_gpus >= 4 and story.coarsest_step >= step]
    jobs, expected = zip(
        *(story.told(f"job {n}", range(4 * n, 4 * n + 4), n % 4, HOUR) for n, story in enumerate(stories)),
        strict=True,
    )
    fleet = Fleet(jobs, 4 * len(jobs), per_node=4, step=step, signals=FULL)
    assert judge(fleet, analyze(fleet, 12 * HOUR), list(chain(*expected))).problems == []
