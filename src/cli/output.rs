//! Everything that commands print. Text from the cluster cannot steer the terminal, and a closed pipe is no error.

use std::io::{IsTerminal, Write};

use unicode_width::UnicodeWidthStr;

use crate::text::{escaped, is_unprintable, one_line, printable_lines};

/// A longer cell is printed whole, but widens no other row.
const WIDEST_COLUMN: usize = 512;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OutputFormat {
    Table,
    Json,
}

/// Lines and tabs are kept, and whatever else is unprintable is escaped as in JSON.
pub fn write_raw(text: &str) {
    write_unescaped(&escaped(text));
}

fn write_unescaped(text: &str) {
    let mut stdout = std::io::stdout().lock();
    let _ = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
}

pub fn print(line: impl AsRef<str>) {
    write_raw(&format!("{}\n", one_line(line.as_ref())));
}

pub fn print_json(value: &impl serde::Serialize) {
    write_raw(&format!("{}\n", serde_json::to_string_pretty(value).unwrap_or_default()));
}

/// Many lines in one write.
pub fn print_all(lines: impl IntoIterator<Item = String>) {
    write_raw(&lines.into_iter().map(|line| one_line(&line) + "\n").collect::<String>());
}

/// On standard error.
pub fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", one_line(line));
}

pub fn warn(line: &str) {
    note(&format!("warning: {line}"));
}

pub fn error(message: &str) {
    let lines: Vec<_> = message.lines().map(one_line).collect();
    let _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n"));
}

/// clap quotes the arguments as they are.
pub fn exit_with_usage(error: &clap::Error) -> ! {
    if !error.use_stderr() {
        error.exit();
    }
    let _ = write!(std::io::stderr(), "{}", printable_lines(&error.render().to_string()));
    std::process::exit(error.exit_code())
}

/// Aligned columns. The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    // Measured as it is printed: a Chinese character takes two columns, and a combining accent none.
    let printed = |cell: &String| cell.replace(is_unprintable, " ");
    let mut widths: Vec<usize> = Vec::new();
    for row in rows {
        widths.resize(widths.len().max(row.len()), 0);
        widths
            .iter_mut()
            .zip(row)
            .for_each(|(width, cell)| *width = printed(cell).width().clamp(*width, WIDEST_COLUMN));
    }
    let padded = |(cell, width): (String, &usize)| {
        let gap = " ".repeat(width.saturating_sub(cell.width()) + 3);
        cell + &gap
    };
    let line = |row: &Vec<String>| one_line(&row.iter().map(printed).zip(&widths).map(padded).collect::<String>());
    rows.iter().map(line).collect()
}

/// At most so many columns of a terminal, marked if it is cut.
fn fit(line: &str, columns: usize) -> String {
    // Terminals differ on whether joined emoji are drawn as one, so each character is counted too.
    let width = |text: &str| text.width().max(text.split_inclusive(|_: char| true).map(str::width).sum());
    if width(line) <= columns {
        return line.into();
    }
    let mark = &"..."[..columns.min(3)];
    let ends = Vec::from_iter(line.char_indices().map(|(index, _)| index));
    let fitting = ends.partition_point(|end| width(&line[..*end]) + mark.len() <= columns);
    format!("{}{mark}", &line[..ends[fitting.saturating_sub(1)]])
}

pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

/// A table that is redrawn on a terminal, and a line per change in a pipe.
pub struct ProgressTable {
    heading: Vec<String>,
    shown: Vec<Vec<String>>,
    lines_drawn: usize,
    uses_stderr: bool,
}

impl ProgressTable {
    pub fn new(heading: Vec<String>) -> Self {
        Self { heading, shown: Vec::new(), lines_drawn: 0, uses_stderr: false }
    }

    /// There it is never redrawn.
    pub fn on_stderr(self, uses_stderr: bool) -> Self {
        Self { uses_stderr, ..self }
    }

    pub fn print(&self, line: &str) {
        if self.uses_stderr { note(line) } else { print(line) }
    }

    /// Rows keep their places from call to call.
    pub fn show(&mut self, rows: Vec<Vec<String>>) {
        if rows == self.shown {
            return;
        }
        match terminal_size().filter(|_| !self.uses_stderr) {
            Some((width, height)) if rows.len() + 2 <= height => self.redraw(&rows, width),
            _ => {
                let changed = rows.iter().enumerate().filter(|(index, row)| self.shown.get(*index) != Some(row));
                changed.for_each(|(_, row)| self.print(&row.join("  ")));
                self.lines_drawn = 0;
            }
        }
        self.shown = rows;
    }

    fn redraw(&mut self, rows: &[Vec<String>], width: usize) {
        let lines = table(&[std::slice::from_ref(&self.heading), rows].concat());
        let mut frame = if self.lines_drawn > 0 { format!("\x1b[{}F\x1b[J", self.lines_drawn) } else { String::new() };
        for line in &lines {
            // A line that wrapped would throw off the count of lines to erase.
            frame += &fit(line, width - 1);
            frame.push('\n');
        }
        write_unescaped(&frame);
        self.lines_drawn = lines.len();
    }
}

pub fn is_terminal() -> bool {
    terminal_size().is_some()
}

/// Replaces what the terminal shows with as many of the lines as fit.
pub fn fill_screen(lines: impl Iterator<Item = String>) {
    let Some((width, height)) = terminal_size() else { return };
    let lines = lines.take(height - 1).map(|line| format!("{}\x1b[K\n", fit(&one_line(&line), width - 1)));
    write_unescaped(&format!("\x1b[H{}\x1b[J", String::from_iter(lines)));
}

fn terminal_size() -> Option<(usize, usize)> {
    let capable = std::io::stdout().is_terminal() && std::env::var("TERM").map_or(true, |term| term != "dumb");
    let size = rustix::termios::tcgetwinsize(std::io::stdout()).ok().filter(|_| capable)?;
    Some(if size.ws_col == 0 || size.ws_row == 0 { (80, 24) } else { (size.ws_col.into(), size.ws_row.into()) })
}

#[test]
fn columns_line_up_whatever_the_characters() {
    let cells = ["abcde", "日本", "e\u{301}", "🚀", "a\tb\u{202e}", "\u{200b}"];
    let expected = ["abcde   x", "日本    x", "e\u{301}       x", "🚀      x", "a b     x", "\u{200b}        x"];
    assert_eq!(table(&cells.map(|cell| row([cell, "x"]))), expected);
}

#[test]
fn a_redrawn_line_fills_the_terminal_and_never_wraps() {
    assert_eq!(
        [fit("日本語です", 10), fit("日本語です", 8), fit("abc", 2), fit("abc", 0)],
        ["日本語です", "日本...", "..", ""]
    );
}

#[test]
fn a_very_long_cell_widens_no_other_row() {
    let lines = table(&[row(["a", "b"]), row([&"c".repeat(70_000), "d"])]);
    assert_eq!([lines[0].len(), lines[1].len()], [WIDEST_COLUMN + 4, 70_004]);
}
