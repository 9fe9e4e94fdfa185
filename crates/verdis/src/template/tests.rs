use std::convert::Infallible;

use proptest::prelude::*;

use super::parts::{Argument, Template, TemplateParts};
use super::*;

/// The arguments, with each name filled as `<name>`.
fn filled(text: &str) -> Vec<String> {
    let template = CommandTemplate::parse(text).unwrap();
    let fill = |argument: Argument<'_>| {
        let mut out = Vec::new();
        let value = |name: usize| Ok::<_, Infallible>(format!("<{}>", template.names()[name]));
        argument.fill(&mut out, value).unwrap();
        String::from_utf8(out).unwrap()
    };
    template.arguments().map(fill).collect()
}

#[test]
fn a_command_is_split_before_it_is_filled() {
    assert_eq!(filled(" SET\ta:{{{user}}}  {{a}}{{b.c}}\r\n"), ["SET", "a:{<user>}", "<a><b.c>"]);
    assert_eq!(filled("SET {{ a }} {{Ann's pay (€)}}"), ["SET", "<a>", "<Ann's pay (€)>"]);
    assert_eq!(filled(r#"SET "{{a}} \x41;" ''"#), ["SET", "<a> A;", ""]);
    assert_eq!(filled(r#"SET {tag} '{"a":{"b":{{n}}}}'"#), ["SET", "{tag}", r#"{"a":{"b":<n>}}"#]);
    assert_eq!(CommandTemplate::parse("MSET {{b}} {{a}} {{b}} 1").unwrap().names(), ["b", "a"]);
}

#[test]
fn a_bad_template_is_refused_with_its_cause() {
    for (text, cause) in [
        (" ", "no command"),
        ("SET {{a 1", "never closed"),
        ("SET {{a} {{b}}", "never closed"),
        ("SET '{{a' }}", "never closed"),
        ("SET {{ }} 1", "no name"),
        ("SET a 'b", "quote is never closed"),
        ("SET a 'b'c", "followed by a space"),
        ("RPUSH l {{a}}; INCR n", "another command"),
        ("RPUSH l 'a'\nINCR n", "another command"),
        ("{{command}} a", "written out"),
        ("eval 'return {{a}}' 0", "ARGV"),
    ] {
        let error = CommandTemplate::parse(text).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn one_string_keeps_its_spaces_and_quotes() {
    let (template, mut out) = (Template::parse("fix '{{ref}}'; {{ref}}").unwrap(), Vec::new());
    template.text().fill(&mut out, |_| Ok::<_, Infallible>("{{ref}}")).unwrap();
    assert_eq!(template.names(), ["ref"]);
    assert_eq!(out, b"fix '{{ref}}'; {{ref}}");
    assert_eq!(template.text().fill(&mut out, |_| Err::<&str, _>("missing")), Err("missing"));
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn every_name_of_a_template_that_parses_is_listed(text in r#"[a{}'"\\ ;é\n]{0,16}"#) {
        if let Ok(template) = CommandTemplate::parse(&format!("SET {text}")) {
            let mut used: Vec<_> = template.arguments().flat_map(Argument::names).collect();
            used.sort_unstable();
            used.dedup();
            prop_assert_eq!(used, Vec::from_iter(0..template.names().len()));
        }
    }
}
