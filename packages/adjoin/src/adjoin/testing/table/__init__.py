"""The table of ops: a row for each public function, with samples and an independent reference."""

from adjoin.testing.table import (
    derived,
    elementwise,
    indexing,
    losses,
    neural,
    products,
    random,
    rectifiers,
    reductions,
    shapes,
)

ROWS = [
    row
    for family in (
        elementwise,
        shapes,
        indexing,
        reductions,
        products,
        neural,
        rectifiers,
        losses,
        random,
        derived,
    )
    for row in family.ROWS
]
