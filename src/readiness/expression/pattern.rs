//! CEL's `matches`. The library's own cannot be stopped, and one call of it can take minutes.

use regex_automata::{
    Input,
    hybrid::dfa::DFA,
    nfa::thompson::{NFA, WhichCaptures, pikevm::PikeVM},
};

use super::budget::{self, Limit};

const LONGEST: usize = 1024;
const COMPILED: usize = 4 << 20;
/// Folding the case of a class visits each of its characters, which can be a million.
const FOLDED_CLASSES: usize = 16;
/// A step is one state of the pattern at one byte of the text.
const STEPS: usize = 2_000_000;

/// `None` if the pattern is not valid.
pub fn is_match(text: &str, pattern: &str) -> Option<bool> {
    let nfa = compile(pattern)?;
    budget::check_time();
    if let Some(found) = search_in_steps(&nfa, text) {
        return Some(found);
    }
    // This search takes any pattern and cannot be stopped, so it starts only if its worst case is short.
    if nfa.states().len().saturating_mul(text.len()) > STEPS {
        budget::exceed(Limit::PatternSteps);
    }
    let search = PikeVM::new_from_nfa(nfa).ok()?;
    Some(search.is_match(&mut search.create_cache(), text))
}

fn compile(pattern: &str) -> Option<NFA> {
    if pattern.len() > LONGEST {
        budget::exceed(Limit::PatternSize);
    }
    let mut flags = pattern.split("(?").skip(1).filter_map(|group| group.split([':', ')', '<']).next());
    let classes: usize = ["[", "\\p", "\\P", "&&", "--", "~~"].iter().map(|start| pattern.matches(start).count()).sum();
    if classes > FOLDED_CLASSES && flags.any(|flags| flags.contains('i')) {
        budget::exceed(Limit::PatternClasses);
    }
    let config = NFA::config().nfa_size_limit(Some(COMPILED)).which_captures(WhichCaptures::Implicit);
    match NFA::compiler().configure(config).build(pattern) {
        Err(error) if error.size_limit().is_some() => budget::exceed(Limit::PatternSize),
        built => built.ok(),
    }
}

/// `None` if the pattern has too many states for this text, or needs word boundaries in text that is not ASCII.
fn search_in_steps(nfa: &NFA, text: &str) -> Option<bool> {
    // It would find an empty match inside a character.
    if nfa.has_empty() && nfa.look_set_any().contains_word() && !text.is_ascii() {
        return None;
    }
    let config =
        DFA::config().unicode_word_boundary(true).skip_cache_capacity_check(true).minimum_cache_clear_count(Some(1));
    let dfa = DFA::builder().configure(config).build_from_nfa(nfa.clone()).ok()?;
    let mut cache = dfa.create_cache();
    let mut state = dfa.start_state_forward(&mut cache, &Input::new(text)).ok()?;
    for chunk in text.as_bytes().chunks(64) {
        budget::check_time();
        for byte in chunk {
            state = dfa.next_state(&mut cache, state, *byte).ok().filter(|state| !state.is_quit())?;
            if state.is_match() || state.is_dead() {
                return Some(state.is_match());
            }
        }
    }
    Some(dfa.next_eoi_state(&mut cache, state).ok()?.is_match())
}
