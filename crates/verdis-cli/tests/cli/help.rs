//! The layout of `--help`.

use std::collections::HashSet;

use crate::support::Desk;

#[test]
fn each_help_starts_with_the_common_flags_and_has_no_heading_twice() {
    let desk = Desk::new(String::new());
    for (command, common) in [
        ("run", "--check --job --report --failed-out"),
        ("update", "--field --dry-run --create --once"),
        ("replay", "--since --until --tz --follow --job --dry-run"),
        ("consume", "--group --consumer --drain --dry-run"),
        ("jobs", "--forget --json"),
        ("receipt", "--void"),
        ("audit", "--json"),
        ("blame", "--for --enable-events"),
        ("drill", "--fault --baseline --times"),
        ("proxy", "--listen --metrics"),
        ("doctor", "--json"),
    ] {
        let help = desk.run(&format!("{command} --help"), 0).stdout;

        let mut headings = HashSet::new();
        for heading in help.lines().filter(|line| line.ends_with(':') && !line.starts_with(' ')) {
            assert!(headings.insert(heading), "{command} shows {heading} twice");
        }

        let common: Vec<_> = common.split(' ').collect();
        let is_flag = |line: &&str| line.starts_with("  -") || line.starts_with("      --");
        let flags = help.lines().filter(is_flag).filter_map(|line| line.split_whitespace().next());
        assert_eq!(flags.take(common.len()).collect::<Vec<_>>(), common, "{command}");
    }
}
