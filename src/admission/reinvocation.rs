//! Which steps get a second call, by the API server's rule. Pure.

#[derive(Default)]
pub struct Reinvocation<'a> {
    /// Steps with `IfNeeded` that have seen the object as it is now.
    up_to_date: Vec<&'a str>,
    due: Vec<&'a str>,
}

impl<'a> Reinvocation<'a> {
    pub fn note_call(&mut self, step: &'a str, is_reinvocable: bool, has_changed_object: bool) {
        if has_changed_object {
            self.due.append(&mut self.up_to_date);
        }
        self.up_to_date.extend(is_reinvocable.then_some(step));
    }

    pub fn is_due(&self, step: &str) -> bool {
        self.due.contains(&step)
    }
}

#[test]
fn a_step_is_due_once_another_has_changed_the_object() {
    let mut calls = Reinvocation::default();
    calls.note_call("first", true, false);
    calls.note_call("never", false, false);
    calls.note_call("last", true, true);
    assert_eq!(["first", "never", "last"].map(|step| calls.is_due(step)), [true, false, false]);
    calls.note_call("first", true, true);
    assert!(calls.is_due("last"));
}
