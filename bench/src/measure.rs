//! Interleaved rounds, and their medians.

use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

struct Contender<'a> {
    name: &'a str,
    run: Box<dyn FnMut() + 'a>,
    seconds: Vec<f64>,
    cpu_seconds: Vec<f64>,
}

/// The same work done in several ways. The first is compared with each of the others.
#[must_use]
pub struct Race<'a> {
    title: &'a str,
    operations: usize,
    contenders: Vec<Contender<'a>>,
}

/// Of this process and of its children that have ended, so never of a server.
fn cpu_seconds() -> f64 {
    let usages =
        [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(|who| getrusage(who).unwrap());
    let micros = usages.map(|usage| (usage.user_time() + usage.system_time()).num_microseconds());
    micros.iter().sum::<i64>() as f64 / 1e6
}

pub fn rounds(default: usize) -> usize {
    std::env::var("ROUNDS").map_or(default, |rounds| rounds.parse().unwrap())
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl<'a> Race<'a> {
    pub fn new(title: &'a str, operations: usize) -> Self {
        Self { title, operations, contenders: Vec::new() }
    }

    pub fn enter(mut self, name: &'a str, run: impl FnMut() + 'a) -> Self {
        if std::env::var("WITHOUT")
            .is_ok_and(|names| names.split(',').any(|other| name.starts_with(other)))
        {
            return self;
        }
        let (seconds, cpu_seconds) = Default::default();
        self.contenders.push(Contender { name, run: Box::new(run), seconds, cpu_seconds });
        self
    }

    /// After each run, and outside its time, `check` judges the result and clears it away.
    pub fn run(mut self, mut check: impl FnMut()) {
        let rounds = rounds(7);
        let count = self.contenders.len();
        // Round 0 warms up. Who goes first changes with each round.
        for (round, place) in
            (0..=rounds).flat_map(|round| (0..count).map(move |place| (round, place)))
        {
            let contender = &mut self.contenders[(round + place) % count];
            let (started, cpu_before) = (Instant::now(), cpu_seconds());
            (contender.run)();
            if round > 0 {
                contender.seconds.push(started.elapsed().as_secs_f64());
                contender.cpu_seconds.push(cpu_seconds() - cpu_before);
            }
            check();
        }
        self.print();
    }

    fn print(&self) {
        let (first, operations) = (&self.contenders[0], self.operations as f64);
        println!("\n{}", self.title);
        for (place, contender) in self.contenders.iter().enumerate() {
            let rate = operations / median(contender.seconds.clone());
            let cpu = median(contender.cpu_seconds.clone()) * 1e9 / operations;
            print!("  {:<34}{rate:>10.0} /s {cpu:>8.0} ns CPU", contender.name);
            if place > 0 {
                let ratios =
                    contender.seconds.iter().zip(&first.seconds).map(|(own, first)| own / first);
                print!("   {} is {:.2}x", first.name, median(ratios));
            }
            println!();
        }
    }
}
