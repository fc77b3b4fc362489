//! Days, times and windows, as each tool spells and means them.

use std::{collections::BTreeSet, time::Duration};

use keelson_api::{
    reboot_policy::{Day, Window},
    values::{DurationText, show_duration},
};

use super::error::SettingError;

const DAY: u32 = 24 * 3600;
/// From Sunday, as Go counts them.
const DAYS: [(&str, Day); 7] = [
    ("sunday", Day::Sun),
    ("monday", Day::Mon),
    ("tuesday", Day::Tue),
    ("wednesday", Day::Wed),
    ("thursday", Day::Thu),
    ("friday", Day::Fri),
    ("saturday", Day::Sat),
];

pub fn check_zone(setting: &'static str, zone: &str) -> Result<(), SettingError> {
    let known = jiff::tz::TimeZone::get(zone).ok().filter(|zone| !zone.is_unknown());
    known.map(drop).ok_or_else(|| SettingError::UnknownZone { setting, zone: zone.into() })
}

/// Its number, from a number, two or three letters, or the whole name.
pub fn day(text: &str) -> Option<usize> {
    let text = text.to_lowercase();
    let by_name = || DAYS.iter().position(|(name, _)| [&name[..2], &name[..3], name].contains(&&*text));
    text.parse().ok().filter(|number| *number < DAYS.len()).or_else(by_name)
}

/// Seconds since midnight, from `17`, `17:00`, `17:00:00`, `5pm` or `05:00pm`.
pub fn time(text: &str) -> Option<u32> {
    let text = text.to_lowercase();
    let half = [("am", 0), ("pm", 12)].into_iter().find_map(|(word, hours)| Some((text.strip_suffix(word)?, hours)));
    let number =
        |part: &str| part.parse::<u32>().ok().filter(|it| *it < 60 && part.bytes().all(|c| c.is_ascii_digit()));
    let parts: Vec<u32> = half.map_or(&*text, |(digits, _)| digits).split(':').map(number).collect::<Option<_>>()?;
    let hour = match half {
        Some((_, hours)) => (parts[0] <= 12).then(|| parts[0] % 12 + hours)?,
        None => (parts[0] < 24).then_some(parts[0])?,
    };
    (parts.len() <= 3).then(|| hour * 3600 + parts.get(1).unwrap_or(&0) * 60 + parts.get(2).unwrap_or(&0))
}

/// A start within a minute moves to the next, so that the window never opens early.
fn window(days: &BTreeSet<usize>, start: u32, end: u32, zone: &str) -> Option<Window> {
    let start = Some(start.next_multiple_of(60)).filter(|start| *start < end.min(DAY))?;
    let mut days: Vec<_> = days.iter().filter(|_| days.len() < DAYS.len()).map(|day| DAYS[*day].1).collect();
    days.sort_by_key(|day| *day as u8);
    Some(Window {
        days,
        weeks: Vec::new(),
        start: format!("{:02}:{:02}", start / 3600, start / 60 % 60),
        duration: DurationText(show_duration(Duration::from_secs((end - start).into()))),
        time_zone: zone.into(),
    })
}

/// `None` for any time. kured asks what day it is *now*, so its night is the morning and the evening of each day.
pub fn of_kured(days: &BTreeSet<usize>, start: u32, end: u32, zone: &str) -> Option<Vec<Window>> {
    // kured includes the last second, which matters only for such an end as 23:59:59.
    let (is_overnight, is_daily, end) =
        (start > end, days.len() == DAYS.len(), end + u32::from(!end.is_multiple_of(60)));
    let spans = match (is_overnight, is_daily) {
        (false, true) if (start, end) == (0, DAY) => return None,
        (false, _) => vec![(start, end)],
        (true, true) if start.next_multiple_of(60) < DAY => vec![(start, DAY + end)],
        (true, _) => vec![(0, end), (start, DAY)],
    };
    Some(spans.into_iter().filter_map(|(start, end)| window(days, start, end, zone)).collect())
}

/// From `14:00` or `Thu 23:00`. The window belongs to the day on which it opens, as Keelson's does.
pub fn of_flatcar(start: &str, length: Duration, zone: &str) -> Option<Window> {
    let (days, start) = match Vec::from_iter(start.split_whitespace())[..] {
        [start] => ((0..DAYS.len()).collect(), start),
        [name, start] => (BTreeSet::from([day(name).filter(|_| name.len() == 3)?]), start),
        _ => return None,
    };
    // It reads an hour and a minute, and passes over whatever follows.
    let (hour, rest) = start.split_once(':')?;
    let start = time(&format!("{hour}:{}", rest.split(|c: char| !c.is_ascii_digit()).next()?))?;
    let period = if days.len() == 1 { 7 * DAY } else { DAY };
    window(&days, start, start + u32::try_from(length.as_secs()).ok().filter(|length| *length < period)?, zone)
}
