//! What pasted text often has, and a parser's error does not name. Found in one pass, however many errors there are.

#[derive(Clone, Copy)]
enum Hint {
    NoBreakSpace,
    Fence,
    SlashComment,
}

/// For each line.
pub struct Hints(Vec<Option<Hint>>);

impl Hints {
    pub fn of(text: &str) -> Self {
        let hint = |line: &str| match line.trim_start() {
            _ if line.contains('\u{a0}') => Some(Hint::NoBreakSpace),
            _ if line.starts_with("```") => Some(Hint::Fence),
            start => start.starts_with("//").then_some(Hint::SlashComment),
        };
        Self(text.lines().map(hint).collect())
    }

    /// The end of the message for an error on this line. A parser notices up to two lines late.
    pub fn near(&self, line: usize) -> &'static str {
        match self.0[..line.min(self.0.len())].iter().rev().take(3).find_map(|hint| *hint) {
            Some(Hint::NoBreakSpace) => "; retype the no-break space here as a plain one",
            Some(Hint::Fence) => "; remove the ``` lines, which are Markdown",
            Some(Hint::SlashComment) => "; neither JSON nor YAML has // comments",
            None => "",
        }
    }
}
