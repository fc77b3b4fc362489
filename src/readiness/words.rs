//! What the English in a phase, a reason or a condition's name says about health.

const BAD: &[&str] = &[
    "aborted",
    "backoff",
    "broken",
    "canceled",
    "cancelled",
    "conflict",
    "conflicted",
    "crash",
    "crashed",
    "critical",
    "degraded",
    "denied",
    "err",
    "error",
    "errored",
    "errors",
    "exceeded",
    "exception",
    "expired",
    "fail",
    "failed",
    "failing",
    "failure",
    "failures",
    "fatal",
    "forbidden",
    "invalid",
    "lost",
    "misconfigured",
    "red",
    "rejected",
    "stalled",
    "timedout",
    "timeout",
    "unable",
    "unhealthy",
    "unreachable",
    "unrecoverable",
    "unsuccessful",
];
const PAUSED: &[&str] = &["halted", "hibernated", "hibernation", "pause", "paused", "stopped", "suspend", "suspended"];
const BUSY: &[&str] = &[
    "blocked",
    "down",
    "inactive",
    "init",
    "inprogress",
    "notready",
    "offline",
    "partial",
    "partially",
    "progress",
    "queued",
    "retry",
    "submitted",
    "unavailable",
    "unknown",
    "unready",
    "warn",
    "yellow",
];
const GOOD: &[&str] = &[
    "accepted",
    "active",
    "admitted",
    "applied",
    "approved",
    "available",
    "bound",
    "complete",
    "completed",
    "configured",
    "connected",
    "created",
    "deployed",
    "done",
    "established",
    "finished",
    "found",
    "green",
    "healthy",
    "initialized",
    "installed",
    "issued",
    "latest",
    "ok",
    "online",
    "operational",
    "passed",
    "programmed",
    "provisioned",
    "published",
    "ready",
    "reconciled",
    "resolved",
    "running",
    "serving",
    "stable",
    "succeed",
    "succeeded",
    "success",
    "successful",
    "successfully",
    "sync",
    "synced",
    "synchronized",
    "up",
    "valid",
];
/// Words in "-ing" that name a thing or a steady state, not work under way.
const NOT_WORK: &[&str] = &[
    "accepting",
    "alerting",
    "archiving",
    "billing",
    "binding",
    "listening",
    "logging",
    "mapping",
    "monitoring",
    "networking",
    "passing",
    "routing",
    "streaming",
    "string",
    "succeeding",
    "tracing",
    "warning",
    "working",
];
const NEGATIONS: &[&str] = &["no", "non", "not", "out", "without"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sentiment {
    Good,
    Busy,
    Paused,
    Bad,
}

/// `HTTPRouteNotReady`, `NOT_READY` and `not ready` all give their words, in lower case.
pub fn split(text: &str) -> Vec<String> {
    let letters: Vec<char> = text.chars().take(200).collect();
    let mut spaced = String::new();
    for (index, letter) in letters.iter().enumerate() {
        let after_lower = index > 0 && letters[index - 1].is_lowercase();
        let before_lower = letters.get(index + 1).is_some_and(|next| next.is_lowercase());
        if letter.is_uppercase() && (after_lower || before_lower) {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(Into::into).collect()
}

fn sentiment_of_word(word: &str) -> Option<Sentiment> {
    let lists = [(BAD, Sentiment::Bad), (PAUSED, Sentiment::Paused), (GOOD, Sentiment::Good), (BUSY, Sentiment::Busy)];
    let listed = lists.into_iter().find(|(list, _)| list.contains(&word)).map(|(_, sentiment)| sentiment);
    listed.or_else(|| (word.len() > 5 && word.ends_with("ing") && !NOT_WORK.contains(&word)).then_some(Sentiment::Busy))
}

/// The worst word wins, except that "RollingUpdateComplete" is over. A negation applies to the next word that has a sentiment.
pub fn sentiment(text: &str) -> Option<Sentiment> {
    let (words, mut negated, mut worst) = (split(text), false, None);
    for word in &words {
        negated |= NEGATIONS.contains(&word.as_str());
        let Some(sentiment) = sentiment_of_word(word) else { continue };
        worst = worst.max(match (std::mem::take(&mut negated), sentiment) {
            (false, sentiment) => Some(sentiment),
            (true, Sentiment::Good) => Some(Sentiment::Busy),
            (true, _) => None,
        });
    }
    if words == ["new"] {
        return Some(Sentiment::Busy);
    }
    let is_over = |word: &String| {
        ["complete", "completed", "done", "finished", "succeeded", "successful"].contains(&word.as_str())
    };
    let ends_well = words.last().is_some_and(is_over) && !words.iter().any(|word| NEGATIONS.contains(&word.as_str()));
    if worst == Some(Sentiment::Busy) && ends_well { Some(Sentiment::Good) } else { worst }
}
