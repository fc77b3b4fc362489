//! A few quick seeds of `make explore`.

use crate::support::KEELSON;

fn keeps_its_promises(seed: u64) {
    let outcome = keelson_testbed::explore::run(KEELSON.as_ref(), seed);
    let stories: Vec<_> = outcome.broken.into_iter().map(|(_, story)| story).collect();
    assert!(stories.is_empty(), "{}", stories.join("\n\n"));
    assert!(!outcome.turns.is_empty() || !outcome.drainers.is_empty(), "no node was drained");
}

#[test]
fn seed_5() {
    keeps_its_promises(5);
}

#[test]
fn seed_38() {
    keeps_its_promises(38);
}

#[test]
fn seed_98_with_only_foreign_drains() {
    keeps_its_promises(98);
}

#[test]
fn seed_4_with_repairs() {
    keeps_its_promises(4);
}
