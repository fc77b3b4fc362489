//! The order of steps, from their `before` and `after`. Pure.

use std::collections::{BTreeMap, BTreeSet};

pub struct OrderConstraints<'a> {
    pub name: &'a str,
    pub after: &'a [String],
    pub before: &'a [String],
}

#[derive(Debug, PartialEq)]
pub struct StepPosition<'a> {
    pub name: &'a str,
    /// The members of the cycle that it is in, itself included. Empty if it is in none.
    pub cycle: Vec<&'a str>,
}

/// Of the steps whose predecessors have all gone, the first by name goes next. A cycle affects only its members:
/// what must come before one of them still comes before whatever follows another.
pub fn sort<'a>(steps: &[OrderConstraints<'a>]) -> Vec<StepPosition<'a>> {
    let mut earlier: BTreeMap<&str, BTreeSet<&str>> = steps.iter().map(|step| (step.name, BTreeSet::new())).collect();
    for step in steps {
        let pairs = step
            .after
            .iter()
            .map(|other| (other.as_str(), step.name))
            .chain(step.before.iter().map(|other| (step.name, other.as_str())));
        for (first, second) in pairs {
            if earlier.contains_key(first) {
                earlier.entry(second).and_modify(|earlier| _ = earlier.insert(first));
            }
        }
    }
    let ancestors: BTreeMap<&str, BTreeSet<&str>> =
        earlier.keys().map(|name| (*name, reachable(&earlier, name))).collect();
    let is_mutual = |one: &str, other: &str| ancestors[one].contains(other) && ancestors[other].contains(one);
    let blockers = |name: &'a str| (name, ancestors[name].iter().filter(|other| !is_mutual(name, other)).count());
    let (mut waiting, mut places): (BTreeMap<&str, usize>, _) =
        (ancestors.keys().copied().map(blockers).collect(), Vec::new());
    while let Some(name) = waiting.iter().find(|(_, blockers)| **blockers == 0).map(|(name, _)| *name) {
        waiting.remove(name);
        for (_, blockers) in
            waiting.iter_mut().filter(|(later, _)| ancestors[**later].contains(name) && !is_mutual(later, name))
        {
            *blockers -= 1;
        }
        places.push(StepPosition {
            name,
            cycle: ancestors[name].iter().copied().filter(|other| is_mutual(name, other)).collect(),
        });
    }
    places
}

fn reachable<'a>(edges: &BTreeMap<&'a str, BTreeSet<&'a str>>, from: &'a str) -> BTreeSet<&'a str> {
    let (mut found, mut next) = (BTreeSet::new(), vec![from]);
    while let Some(name) = next.pop() {
        next.extend(edges[name].iter().copied().filter(|other| found.insert(*other)));
    }
    found
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Each step with those that it comes after.
    fn sorted(steps: &[(&'static str, Vec<String>)]) -> Vec<(String, usize)> {
        let constraints: Vec<_> =
            steps.iter().map(|(name, after)| OrderConstraints { name, after, before: &[] }).collect();
        sort(&constraints).into_iter().map(|place| (place.name.into(), place.cycle.len())).collect()
    }

    #[test]
    fn a_cycle_is_its_members_alone_and_order_carries_through_it() {
        let after = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        let steps = [
            ("a", after(&["y"])),
            ("x", after(&["y", "z"])),
            ("y", after(&["x"])),
            ("z", after(&["absent"])),
            ("zz", after(&["zz"])),
        ];
        let expected = [("z", 0), ("x", 2), ("y", 2), ("a", 0), ("zz", 1)];
        assert_eq!(sorted(&steps), expected.map(|(name, cycle)| (name.to_owned(), cycle)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_step_has_one_place_that_honours_its_constraints_in_any_listing(afters in vec(vec("[a-g]", 0..3), 6)) {
            let mut steps: Vec<_> = ["a", "b", "c", "d", "e", "f"].into_iter().zip(afters).collect();
            let order = sorted(&steps);
            let place = |name: &str| order.iter().position(|(placed, _)| placed == name);
            prop_assert_eq!(order.len(), steps.len());
            for (name, after) in &steps {
                for (later, first) in after.iter().filter_map(|first| place(name).zip(place(first))) {
                    prop_assert!(first < later || (order[first].1 > 0 && order[later].1 > 0));
                }
            }
            steps.reverse();
            prop_assert_eq!(sorted(&steps), order);
        }
    }
}
