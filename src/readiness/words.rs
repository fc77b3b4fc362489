//! What the English in a phase, a reason or a condition's name says about health.

const BAD: &[&str] = &[
    "abandoned",
    "aborted",
    "backoff",
    "broken",
    "canceled",
    "cancelled",
    "conflict",
    "conflicted",
    "corrupt",
    "corrupted",
    "crash",
    "crashed",
    "crashloop",
    "critical",
    "dead",
    "degraded",
    "denied",
    "err",
    "error",
    "errored",
    "errors",
    "evicted",
    "exceeded",
    "exception",
    "expired",
    "fail",
    "failed",
    "failing",
    "failure",
    "failures",
    "fatal",
    "faulted",
    "faulty",
    "forbidden",
    "invalid",
    "lost",
    "misconfigured",
    "red",
    "refused",
    "rejected",
    "revoked",
    "stalled",
    "timedout",
    "timeout",
    "unable",
    "unauthorized",
    "unhealthy",
    "unreachable",
    "unrecoverable",
    "unschedulable",
    "unsuccessful",
];
const PAUSED: &[&str] = &[
    "halted",
    "hibernated",
    "hibernating",
    "hibernation",
    "pause",
    "paused",
    "sleeping",
    "stopped",
    "suspend",
    "suspended",
];
const BUSY: &[&str] = &[
    "awaiting",
    "blocked",
    "disconnected",
    "down",
    "inactive",
    "incomplete",
    "init",
    "inprogress",
    "notready",
    "offline",
    "outdated",
    "partial",
    "partially",
    "progress",
    "queued",
    "retry",
    "stale",
    "submitted",
    "unavailable",
    "unknown",
    "unready",
    "unspecified",
    "wait",
    "warn",
    "yellow",
];
const GOOD: &[&str] = &[
    "accepted",
    "active",
    "admitted",
    "alive",
    "applied",
    "approved",
    "attached",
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
    "good",
    "green",
    "healthy",
    "initialized",
    "installed",
    "issued",
    "latest",
    "live",
    "ok",
    "online",
    "operational",
    "passed",
    "programmed",
    "provisioned",
    "published",
    "reachable",
    "ready",
    "reconciled",
    "registered",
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
    "uptodate",
    "valid",
    "verified",
];
/// Words in "-ing" that name a thing or a steady state, not work under way.
const NOT_WORK: &[&str] = &[
    "accepting",
    "alerting",
    "archiving",
    "billing",
    "binding",
    "existing",
    "listening",
    "logging",
    "mapping",
    "matching",
    "monitoring",
    "networking",
    "nothing",
    "passing",
    "polling",
    "protecting",
    "replicating",
    "routing",
    "setting",
    "streaming",
    "string",
    "succeeding",
    "tracing",
    "warning",
    "watching",
    "working",
];
/// Work has begun. None of these is ever an outcome.
const BEGUN: &[&str] =
    &["begun", "dispatched", "initiated", "launched", "requested", "spawned", "submitted", "triggered"];
/// Something now exists, or has been looked at.
const CREATED: &[&str] = &["allocated", "assigned", "created", "initialised", "initialized", "observed", "scheduled"];
/// The controller has done its own part, which says nothing of what it started.
const APPLIED: &[&str] = &[
    "accepted",
    "admitted",
    "applied",
    "approved",
    "configured",
    "found",
    "processed",
    "reconcile",
    "reconciled",
    "reconciliation",
    "registered",
    "resolved",
    "started",
    "sync",
    "synced",
    "synchronized",
    "updated",
    "valid",
    "validated",
];
/// Stages that end before an object first works.
const START_UP: &[&str] =
    &["creating", "initializing", "installing", "launching", "new", "pending", "provisioning", "queued", "starting"];
const OTHER_WORK: &[&str] = &[
    "deleting",
    "deploying",
    "progress",
    "progressing",
    "reconciling",
    "restarting",
    "terminating",
    "updating",
    "upgrading",
];
const ENDED: &[&str] = &["complete", "completed", "done", "finished", "succeeded", "successful"];
const NEGATIONS: &[&str] = &["no", "non", "not", "nothing", "out", "without"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sentiment {
    Good,
    Busy,
    Paused,
    Bad,
}

/// A step on the way to an outcome, earliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Begun,
    Created,
    Applied,
}

pub fn is_in(list: &[&str], word: &str) -> bool {
    list.contains(&word)
}

pub fn mentions(text: &str, list: &[&str]) -> bool {
    split(text).iter().any(|word| is_in(list, word))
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
    let is_undone = word.strip_prefix("un").is_some_and(|rest| GOOD.contains(&rest));
    listed
        .or(is_undone.then_some(Sentiment::Busy))
        .or_else(|| (word.len() > 5 && word.ends_with("ing") && !NOT_WORK.contains(&word)).then_some(Sentiment::Busy))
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
    let ends_well = words.last().is_some_and(|word| is_in(ENDED, word)) && !mentions(text, NEGATIONS);
    if worst == Some(Sentiment::Busy) && ends_well { Some(Sentiment::Good) } else { worst }
}

/// The step that a text reports, if it claims no more: `JobCreated` and `ReconcileSuccess`, but not `CreatedAndReady`.
pub fn step(text: &str) -> Option<Step> {
    let mut latest = None;
    for word in split(text) {
        let steps = [(BEGUN, Step::Begun), (CREATED, Step::Created), (APPLIED, Step::Applied)];
        match steps.into_iter().find(|(list, _)| is_in(list, &word)) {
            Some((_, step)) => latest = Some(step),
            None if is_in(ENDED, &word) || word.starts_with("success") => {}
            None if sentiment_of_word(&word).is_some() || is_in(NEGATIONS, &word) => return None,
            None => {}
        }
    }
    latest
}

/// As a condition, `Initialized` comes before `Ready`. As a phase it is often the last.
pub fn phase_step(phase: &str) -> Option<Step> {
    step(phase).map(|step| if mentions(phase, &["initialised", "initialized"]) { Step::Applied } else { step })
}

pub fn is_start_up(text: &str) -> bool {
    split(text).last().is_some_and(|word| is_in(START_UP, word))
}

/// Stricter than [`Sentiment::Busy`], which guesses from grammar.
pub fn is_work_under_way(text: &str) -> bool {
    let ends_in_work = split(text).last().is_some_and(|word| is_in(START_UP, word) || is_in(OTHER_WORK, word));
    ends_in_work && sentiment(text) == Some(Sentiment::Busy)
}

/// Whether a field's name says that it holds the past.
pub fn is_past(key: &str) -> bool {
    mentions(
        key,
        &["attempts", "events", "history", "log", "past", "previous", "recent", "revisions", "timeline", "transitions"],
    )
}
