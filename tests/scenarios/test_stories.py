import pytest

from tests.scenarios.scenario import stage
from tests.scenarios.stories import STORIES


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("story", STORIES)
def test_findings_and_hours_match_the_truth(story, seed):
    scenario = stage(story, seed)
    verdict, wrong_hours = scenario.play()
    assert verdict.problems + wrong_hours == [], scenario
