//! The Sentinels' answers, and what follows from them. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use crate::connection::{Address, Contact};

/// A Sentinel's last answer still counts this long, so that its silence cannot undo a switch.
const ANSWER_LIFE: Duration = Duration::from_secs(30);
/// A client that can also ask the Sentinels itself gets no answer older than this.
const FRESH_FOR: Duration = Duration::from_secs(2);
/// Sentinel names a promoted replica about a second late, and what the old master is sent meanwhile
/// is lost. So writes wait during a promotion, but only this long, since a failover can get stuck.
const MAX_HOLD: Duration = Duration::from_secs(3);

/// What one Sentinel last said.
#[derive(Clone)]
struct SentinelView {
    master: Address,
    /// Each failover raises it. Zero if the Sentinel would not tell.
    epoch: u64,
    heard: Instant,
    /// When this Sentinel last went from naming one master to naming another.
    switched: Option<Instant>,
    /// Since when it has been working on a failover whose new master it does not name yet.
    promoting_since: Option<Instant>,
}

/// What a Sentinel would do about the master that it names.
#[derive(Clone, Copy, Debug)]
pub(super) enum Watch {
    /// It does not count: it knows of no replica, is not running, or will not tell.
    Idle,
    /// It has last had an answer from the master then.
    HeardAt(Instant),
    Unknown,
}

pub(super) struct Answers {
    by_sentinel: Vec<Option<SentinelView>>,
    pub(super) watches: Vec<Watch>,
    pub(super) master: Option<Address>,
}

impl Answers {
    pub(super) fn new(sentinels: usize) -> Self {
        let watches = vec![Watch::Unknown; sentinels];
        Self { by_sentinel: vec![None; sentinels], watches, master: None }
    }

    /// The Sentinel no longer knows the master's name.
    pub(super) fn forget(&mut self, sentinel: usize) {
        self.by_sentinel[sentinel] = None;
        self.watches[sentinel] = Watch::Idle;
    }

    /// Whether the Sentinels that have not heard from `master` since then are too few to replace it.
    pub(super) fn contact(&self, master: &Address, since: Instant, now: Instant) -> Contact {
        let (mut heard, mut unheard) = (0, 0);
        for (view, watch) in self.by_sentinel.iter().zip(&self.watches) {
            let is_about_it = view.as_ref().is_some_and(|view| view.master == *master);
            match watch {
                Watch::Idle => {}
                Watch::HeardAt(moment) if is_about_it && *moment >= since => heard += 1,
                Watch::HeardAt(_) | Watch::Unknown => unheard += 1,
            }
        }
        let is_replaced = self.master.as_ref() != Some(master) || self.is_failing_over(now);
        match heard {
            // Python finds its master by itself, also where no Sentinel answers this client.
            _ if self.master.is_none() => Contact::NoReplicas,
            _ if is_replaced || unheard * 2 > self.watches.len() => Contact::OutOfTouch,
            0 => Contact::NoReplicas,
            _ => Contact::InTouch,
        }
    }

    pub(super) fn note(
        &mut self,
        sentinel: usize,
        master: Address,
        epoch: u64,
        is_promoting: bool,
        now: Instant,
    ) {
        let last = self.by_sentinel[sentinel].take();
        let promoting_since = is_promoting
            .then(|| last.as_ref().and_then(|last| last.promoting_since).unwrap_or(now));
        let switched =
            last.and_then(|last| if last.master == master { last.switched } else { Some(now) });
        self.by_sentinel[sentinel] =
            Some(SentinelView { master, epoch, heard: now, switched, promoting_since });
        let recent = self.by_sentinel.iter().flatten().filter(|a| now - a.heard < ANSWER_LIFE);
        let best = recent.max_by_key(|answer| {
            (answer.epoch, answer.switched, Some(&answer.master) == self.master.as_ref())
        });
        self.master = best.map(|answer| answer.master.clone());
    }

    /// The master, unless no Sentinel has named it for so long that it may have changed.
    pub(super) fn fresh_master(&self, now: Instant) -> Option<&Address> {
        let mut views = self.by_sentinel.iter().flatten();
        let master = self.master.as_ref()?;
        views.any(|view| view.master == *master && now - view.heard < FRESH_FOR).then_some(master)
    }

    pub(super) fn is_failing_over(&self, now: Instant) -> bool {
        self.by_sentinel.iter().flatten().any(|answer| {
            Some(&answer.master) == self.master.as_ref()
                && answer.promoting_since.is_some_and(|since| now - since < MAX_HOLD)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The chosen port after each answer, given as (second, Sentinel, port, epoch).
    fn chosen(steps: &[(u64, usize, u16, u64)]) -> Vec<u16> {
        let (start, mut answers) = (Instant::now(), Answers::new(2));
        let step = |&(second, sentinel, port, epoch): &(u64, usize, u16, u64)| {
            let now = start + Duration::from_secs(second);
            answers.note(sentinel, Address::Tcp("host".into(), port), epoch, false, now);
            let Some(Address::Tcp(_, port)) = answers.master else { panic!("no master") };
            port
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn the_highest_epoch_wins_until_its_sentinel_has_long_been_silent() {
        assert_eq!(
            chosen(&[(0, 0, 1, 0), (0, 1, 2, 1), (9, 0, 1, 0), (40, 0, 1, 0)]),
            [1, 2, 2, 1]
        );
    }

    #[test]
    fn a_promotion_holds_writes_until_it_names_a_master_or_has_taken_too_long() {
        let (start, mut answers) = (Instant::now(), Answers::new(2));
        let mut holds = |second, sentinel, port, epoch, is_promoting| {
            let now = start + Duration::from_secs(second);
            answers.note(sentinel, Address::Tcp("host".into(), port), epoch, is_promoting, now);
            answers.is_failing_over(now)
        };
        assert!(holds(0, 0, 1, 0, true) && holds(1, 1, 1, 0, false) && !holds(4, 0, 1, 0, true));
        assert!(holds(5, 1, 1, 0, true) && !holds(6, 0, 2, 1, false));
    }

    #[test]
    fn a_master_is_out_of_touch_if_the_sentinels_that_miss_it_could_replace_it() {
        let (start, master) = (Instant::now(), Address::Tcp("host".into(), 1));
        let since = start + Duration::from_secs(1);
        let (old, new) = (Watch::HeardAt(start), Watch::HeardAt(since));
        let contact = |watches: [Watch; 3]| {
            let mut answers = Answers::new(3);
            (0..3).for_each(|sentinel| answers.note(sentinel, master.clone(), 0, false, since));
            answers.watches = watches.into();
            answers.contact(&master, since, since)
        };
        assert_eq!(contact([new, new, old]), Contact::InTouch);
        assert_eq!(contact([new, Watch::Idle, old]), Contact::InTouch);
        assert_eq!(contact([new, old, Watch::Unknown]), Contact::OutOfTouch);
        assert_eq!(contact([Watch::Idle, Watch::Idle, Watch::Unknown]), Contact::NoReplicas);
    }

    #[test]
    fn a_master_is_fresh_only_while_a_sentinel_names_it() {
        let (start, mut answers) = (Instant::now(), Answers::new(2));
        let (old, new) = (Address::Tcp("host".into(), 1), Address::Tcp("host".into(), 2));
        answers.note(0, new.clone(), 1, false, start);
        assert_eq!(answers.fresh_master(start), Some(&new));
        answers.note(1, old, 0, false, start + FRESH_FOR);
        assert_eq!(answers.fresh_master(start + FRESH_FOR), None);
    }

    #[test]
    fn between_equal_epochs_only_a_switch_changes_the_master() {
        assert_eq!(chosen(&[(0, 0, 1, 0), (0, 1, 2, 0), (1, 1, 3, 0), (2, 0, 1, 0)]), [1, 1, 3, 3]);
    }
}
