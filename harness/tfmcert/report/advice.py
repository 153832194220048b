"""What to do about a setting that failed."""

from tfmcert.gate.first_layer import AFTER, BEFORE, UNALIGNED
from tfmcert.gate.outcome import SettingOutcome

BY_PLACE = {
    BEFORE: "Look at the preprocessing and at how ensemble members are drawn.",
    AFTER: "Look at the readout: how the network's output is decoded, averaged and scaled back.",
}
BY_KIND = {
    "complete": "Mend the cause that is named, and run the grid again; the finished contexts are kept.",
    "baseline": "Measure both sides with one grid, or write a new baseline with tfmcert gate --update-baseline.",
    "thresholds": "If the model is meant to score so, change the threshold in the grid.",
    "contracts": "Run a failure's script, which needs no tfmcert. If that is meant, list it as known in the grid.",
}


def next_steps(setting: SettingOutcome) -> list[str]:
    kinds = dict.fromkeys(check.key.partition(".")[0] for check in setting.failures)
    place = setting.location.place if setting.location else None
    steps = [BY_PLACE[place]] if place in BY_PLACE else []
    if place and place not in (*BY_PLACE, UNALIGNED):
        steps.append(f"Look at what changed in the code and the weights of {place}.")
    steps += [BY_KIND[kind] for kind in kinds if kind in BY_KIND]
    if setting.baseline and kinds.keys() - {"complete", "baseline"}:
        if "code" in setting.differences.moved:
            steps.append(f"Find the commit with tfmcert bisect {setting.model} --repo DIR --good REF --bad REF.")
        if {"platform", "processor", "precision"} & setting.differences.moved:
            steps.append("The two sides ran on different machines or precisions; tfmcert compare runs both on one.")
        if "adjustments" in setting.differences.moved:
            steps.append("tfmcert now sets the model up otherwise; make the baseline again from the good release.")
        steps.append("If the change is meant, it is the new baseline; tfmcert gate --update-baseline stores one.")
    return steps or [BY_KIND["thresholds"]]
