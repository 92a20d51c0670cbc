"""Which images of a round still have the boxes that a model drafted for them."""

from collections.abc import Mapping
from pathlib import Path

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.layout.plan import Plan
from frcnn.datasets.ledger import Ledgers


def unchecked_drafts(plan: Plan, splits: Mapping[str, Catalog]) -> set[str]:
    """Says how many are unchanged. Once a label file of the round has been changed, the others count as accepted."""
    ledgers, sources = Ledgers(), [source for each in plan.sources.values() for source in each]
    if not any(ledgers.covers(source.location) for source in sources):
        return set()
    images = {file for catalog in splits.values() for file in catalog.files()}
    is_untouched = all(source.items or ledgers.is_draft(source.location) for source in sources)
    items = [item for source in sources for item in source.items]
    changed = {item.image for item in items if not (item.label and ledgers.is_draft(Path(item.label)))}
    drafts = {image for image in images if is_untouched and image not in changed}
    drafts -= {image for image in drafts if ledgers.has_own_labels(Path(image))}
    if not drafts:
        return set()
    count = f"{len(drafts):,} of the {len(images):,} images in {plan.layout.root or sources[0].location}"
    if changed:
        plan.layout.findings.notice(f"The drafts for {count} are unchanged, and count as correct.")
        return set()
    plan.layout.findings.notice(
        f"Nobody has corrected the drafts for {count}. The model's mistakes will be learnt, "
        "and a score on them means little. If you have corrections, save or export them into that folder."
    )
    return drafts
