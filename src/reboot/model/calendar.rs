//! Windows and freezes. A window belongs to the day on which it opens and lasts its duration in elapsed time.
//! A start that a clock change skips moves forward by the gap; one that it repeats means the first of the two.

use std::time::Duration;

use jiff::{Span, Timestamp, civil, fmt::temporal::Pieces, tz::TimeZone};
use keelson_api::reboot_policy as api;

use super::field_error::FieldError;

const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
/// The last second that jiff can hold, late on 9999-12-30. People write the day after it to mean "for ever".
const LAST_SECOND: Timestamp = Timestamp::constant(253_402_207_200, 0);

#[derive(Clone, Debug)]
pub struct ParsedWindow {
    days: Vec<api::Day>,
    weeks: Vec<i32>,
    start: civil::Time,
    duration: Duration,
    zone: TimeZone,
}

#[derive(Clone, Debug)]
pub struct ParsedFreeze {
    pub from: Timestamp,
    pub until: Timestamp,
    pub reason: String,
}

#[derive(Clone, Debug, Default)]
pub struct Calendar {
    pub windows: Vec<ParsedWindow>,
    pub freezes: Vec<ParsedFreeze>,
}

impl ParsedWindow {
    pub fn parse(window: &api::Window) -> Result<Self, FieldError> {
        let time = |(hour, minute): (&str, &str)| civil::Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok();
        let start = window.start.split_once(':').and_then(time);
        let start = start.ok_or_else(|| FieldError::WindowStart(window.start.clone()))?;
        let duration = window.duration.parse().map_err(|error| FieldError::Value("duration", error))?;
        if duration.is_zero() || duration > WEEK {
            return Err(FieldError::WindowDuration);
        }
        let zone = TimeZone::get(&window.time_zone)
            .ok()
            .filter(|zone| !zone.is_unknown())
            .ok_or_else(|| FieldError::TimeZone(window.time_zone.clone()))?;
        if window.weeks.iter().any(|week| !matches!(week, -1 | 1..=5)) {
            return Err(FieldError::Weeks);
        }
        Ok(Self { days: window.days.clone(), weeks: window.weeks.clone(), start, duration, zone })
    }

    /// Its openings, in order, from over a week before `time` to at least the next after it.
    fn openings(&self, time: Timestamp) -> impl Iterator<Item = Timestamp> {
        let today = self.zone.to_datetime(time).date();
        // A fifth Saturday can be four months away.
        let ahead = if self.weeks.is_empty() { 8 } else { 130 };
        let dates = (-8..=ahead).filter_map(move |days| today.checked_add(Span::new().days(days)).ok());
        let opens_on = |date: &civil::Date| {
            let is_in = |week: &i32| {
                if *week < 0 { date.days_in_month() - date.day() < 7 } else { i32::from(date.day() + 6) / 7 == *week }
            };
            (self.days.is_empty() || self.days.iter().any(|day| *day as i8 == date.weekday().to_monday_zero_offset()))
                && (self.weeks.is_empty() || self.weeks.iter().any(is_in))
        };
        dates.filter(opens_on).filter_map(|date| self.zone.to_timestamp(date.to_datetime(self.start)).ok())
    }

    fn spans(&self, time: Timestamp) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        self.openings(time).filter_map(|opening| Some((opening, opening.checked_add(self.duration).ok()?)))
    }
}

impl Calendar {
    /// Without the parts that a request passes over.
    pub fn heeding(&self, windows: bool, freezes: bool) -> Self {
        Self {
            windows: if windows { self.windows.clone() } else { Vec::new() },
            freezes: if freezes { self.freezes.clone() } else { Vec::new() },
        }
    }

    pub fn freeze_at(&self, time: Timestamp) -> Option<&ParsedFreeze> {
        self.freezes
            .iter()
            .filter(|freeze| freeze.from <= time && time < freeze.until)
            .max_by_key(|freeze| freeze.until)
    }

    pub fn in_window(&self, time: Timestamp) -> bool {
        self.windows.is_empty() || self.spans(time).any(|(opens, closes)| opens <= time && time < closes)
    }

    /// The first moment from `time` on that is in a window and in no freeze.
    pub fn next_open(&self, mut time: Timestamp) -> Option<Timestamp> {
        loop {
            time = match self.freeze_at(time) {
                Some(freeze) => freeze.end()?,
                None if self.in_window(time) => return Some(time),
                None => self.spans(time).map(|(opens, _)| opens).filter(|opens| *opens > time).min()?,
            };
        }
    }

    fn is_open(&self, time: Timestamp) -> bool {
        self.in_window(time) && self.freeze_at(time).is_none()
    }

    /// When the open period around `time` ends, unless that is over a week away.
    pub fn closes(&self, time: Timestamp) -> Option<Timestamp> {
        let changes = std::iter::successors(self.next_change(time), |edge| self.next_change(*edge));
        changes.take_while(|edge| edge.duration_since(time).unsigned_abs() <= WEEK).find(|edge| !self.is_open(*edge))
    }

    /// When the calendar closes, if that leaves less than `needed`. A period that is too short from its start
    /// counts as long enough, or nothing would ever start.
    pub fn closes_too_soon(&self, time: Timestamp, needed: Duration) -> Option<Timestamp> {
        let closes = self.closes(time).filter(|_| self.is_open(time))?;
        let last_start = closes.checked_sub(needed).ok().filter(|last_start| *last_start < time)?;
        (self.is_open(last_start) && self.closes(last_start) == Some(closes)).then_some(closes)
    }

    /// No answer of this calendar changes between `time` and then.
    pub fn next_change(&self, time: Timestamp) -> Option<Timestamp> {
        let freezes = self.freezes.iter().map(|freeze| (freeze.from, freeze.until));
        self.spans(time).chain(freezes).flat_map(|(from, until)| [from, until]).filter(|edge| *edge > time).min()
    }

    fn spans(&self, time: Timestamp) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        self.windows.iter().flat_map(move |window| window.spans(time))
    }
}

impl ParsedFreeze {
    pub fn parse(freeze: &api::Freeze) -> Result<Self, FieldError> {
        let time = |field, text: &str| parse_time(text).ok_or_else(|| FieldError::FreezeTime(field, text.into()));
        let (from, until) = (time("from", &freeze.from)?, time("until", &freeze.until)?);
        if until <= from {
            return Err(FieldError::FreezeOrder);
        }
        Ok(Self { from, until, reason: freeze.reason.clone() })
    }

    /// `None` if it lasts for ever.
    pub fn end(&self) -> Option<Timestamp> {
        Some(self.until).filter(|until| *until < LAST_SECOND)
    }
}

fn parse_time(text: &str) -> Option<Timestamp> {
    let is_past_the_last = |time: Pieces| time.date().year() == 9999 && time.offset().is_some();
    text.parse().ok().or_else(|| Pieces::parse(text).is_ok_and(is_past_the_last).then_some(LAST_SECOND))
}

#[cfg(test)]
mod tests {
    use keelson_api::reboot_policy::Day::{self, *};
    use proptest::{prelude::*, sample};

    use super::*;

    const DAYS: [Day; 7] = [Mon, Tue, Wed, Thu, Fri, Sat, Sun];
    const MINUTE: Duration = Duration::from_secs(60);
    /// Clock changes: forward and back, by half an hour, at midnight, and one that skipped a whole day.
    const CHANGES: [(&str, &str); 8] = [
        ("Europe/Berlin", "2027-03-28T01:00:00Z"),
        ("Europe/Berlin", "2027-10-31T01:00:00Z"),
        ("America/New_York", "2027-03-14T07:00:00Z"),
        ("America/New_York", "2027-11-07T06:00:00Z"),
        ("Australia/Lord_Howe", "2027-10-02T15:30:00Z"),
        ("America/Santiago", "2027-09-05T04:00:00Z"),
        ("America/Santiago", "2027-04-04T03:00:00Z"),
        ("Pacific/Apia", "2011-12-30T10:00:00Z"),
    ];

    fn at(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    fn calendar(days: &[Day], start: &str, duration: &str, zone: &str) -> Calendar {
        let window = api::Window {
            days: days.into(),
            weeks: Vec::new(),
            start: start.into(),
            duration: duration.into(),
            time_zone: zone.into(),
        };
        Calendar { windows: vec![ParsedWindow::parse(&window).unwrap()], freezes: Vec::new() }
    }

    #[test]
    fn an_overnight_window_belongs_to_the_day_on_which_it_opens() {
        let saturday_night = calendar(&[Sat], "22:00", "6h", "Europe/Berlin");
        assert!(saturday_night.in_window(at("2027-01-03T02:59:59Z")));
        assert!(!saturday_night.in_window(at("2027-01-03T03:00:00Z")));
        assert!(!saturday_night.in_window(at("2027-01-02T01:00:00Z")));
        assert_eq!(saturday_night.next_open(at("2027-01-03T03:00:00Z")), Some(at("2027-01-09T21:00:00Z")));
    }

    #[test]
    fn a_skipped_start_moves_forward_and_a_repeated_one_opens_once() {
        let night = calendar(&[Sun], "02:30", "20m", "Europe/Berlin");
        assert_eq!(night.next_open(at("2027-03-27T12:00:00Z")), Some(at("2027-03-28T01:30:00Z")));
        assert!(night.in_window(at("2027-10-31T00:35:00Z")));
        assert!(!night.in_window(at("2027-10-31T01:35:00Z")));
    }

    #[test]
    fn a_window_can_be_the_second_tuesday_or_the_last_or_the_fifth_saturday() {
        for (day, week, opening) in [(Tue, 2, "2027-02-09"), (Sat, -1, "2027-02-27"), (Sat, 5, "2027-05-29")] {
            let mut monthly = calendar(&[day], "22:00", "6h", "UTC");
            monthly.windows[0].weeks = vec![week];
            assert_eq!(monthly.next_open(at("2027-02-01T00:00:00Z")), Some(at(&format!("{opening}T22:00:00Z"))));
        }
    }

    #[test]
    fn only_what_fits_starts_unless_nothing_ever_would() {
        let night = calendar(&[], "22:00", "1h", "UTC");
        let is_refused = |time: &str, minutes| {
            night.closes_too_soon(at(&format!("2027-01-01T{time}:00Z")), MINUTE * minutes).is_some()
        };
        assert_eq!([is_refused("22:40", 20), is_refused("22:41", 20), is_refused("22:41", 61)], [false, true, false]);
        assert_eq!(calendar(&[], "22:00", "24h", "UTC").closes(at("2027-01-01T00:00:00Z")), None);
    }

    #[test]
    fn the_next_opening_passes_over_freezes() {
        let mut daily = calendar(&[], "03:00", "1h", "UTC");
        let (from, until) = (at("2027-11-25T00:00:00Z"), at("2028-01-10T03:30:00Z"));
        daily.freezes.push(ParsedFreeze { from, until, reason: String::new() });
        assert_eq!(daily.next_open(at("2027-11-24T12:00:00Z")), Some(until));
    }

    #[test]
    fn a_freeze_can_last_until_the_year_9999() {
        let freeze = |until: &str| {
            ParsedFreeze::parse(&api::Freeze {
                from: "2020-01-01T00:00:00Z".into(),
                until: until.into(),
                reason: "".into(),
            })
        };
        let now = at("2027-01-01T00:00:00Z");
        for (until, opens) in [
            ("9999-01-01T00:00:00Z", Some(at("9999-01-01T03:00:00Z"))),
            ("9999-12-30T21:00:00Z", None),
            ("9999-12-31T23:59:59Z", None),
            ("9999-12-31T23:59:59.999-12:00", None),
        ] {
            let daily = Calendar { freezes: vec![freeze(until).unwrap()], ..calendar(&[], "03:00", "1h", "UTC") };
            assert!(daily.freeze_at(now).is_some());
            assert_eq!(daily.next_open(now), opens, "{until}");
        }
        assert!(["9999-12-31", "9999-12-32T00:00:00Z", "10000-01-01T00:00:00Z"].iter().all(|it| freeze(it).is_err()));
    }

    /// A window, and a minute within two days of a clock change in its zone.
    fn near_a_change() -> impl Strategy<Value = (Calendar, Timestamp)> {
        let days = sample::subsequence(DAYS.to_vec(), 0..=7);
        (sample::select(CHANGES.to_vec()), days, 0..24, 0..4, 1..1800, -2880..2880i64).prop_map(
            |((zone, change), days, hour, quarter, minutes, offset)| {
                let calendar = calendar(&days, &format!("{hour}:{:02}", quarter * 15), &format!("{minutes}m"), zone);
                (calendar, at(change) + jiff::SignedDuration::from_mins(offset))
            },
        )
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn nothing_changes_before_the_next_change((calendar, time) in near_a_change(), share in 0.0..1.0) {
            let gap = time.duration_until(calendar.next_change(time).unwrap());
            prop_assert_eq!(calendar.in_window(time + gap.mul_f64(share)), calendar.in_window(time));
        }

        #[test]
        fn the_next_opening_is_open_and_nothing_before_it_is((calendar, time) in near_a_change(), share in 0.0..1.0) {
            let opening = calendar.next_open(time).unwrap();
            prop_assert!(calendar.in_window(opening));
            prop_assert!(opening == time || !calendar.in_window(time + time.duration_until(opening).mul_f64(share)));
        }

        /// The oracle walks back a minute at a time and reads the wall clock, as a person would.
        #[test]
        fn a_window_is_open_for_its_duration_after_the_wall_clock_shows_its_start((calendar, time) in near_a_change()) {
            let window = &calendar.windows[0];
            let shows_start = |local: civil::DateTime| {
                let day = DAYS[local.weekday().to_monday_zero_offset() as usize];
                local.time() == window.start && (window.days.is_empty() || window.days.contains(&day))
            };
            let opened = (0..window.duration.as_secs() as u32 / 60).map(|back| time - MINUTE * back).any(|moment| {
                let (now, before) = (window.zone.to_offset(moment), window.zone.to_offset(moment - MINUTE * 1500));
                let shift = now.duration_since(before);
                let changed_within_shift = window.zone.to_offset(moment - shift.abs()) != now;
                match (changed_within_shift, shift.is_positive()) {
                    (true, true) => shows_start(now.to_datetime(moment)) || shows_start(before.to_datetime(moment)),
                    (true, false) => false,
                    (false, _) => shows_start(now.to_datetime(moment)),
                }
            });
            prop_assert_eq!(calendar.in_window(time), opened);
        }
    }
}
