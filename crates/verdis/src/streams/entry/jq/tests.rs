use super::*;
use crate::streams::entry::filter::sample_entry;

const PAYLOAD: &str = r#"{"type":"refund","cents":250,"rate":1.50,"id":12345678901234567891,
    "tags":["a","b"],"user":{"name":"Ann \"A\""},"gone":null}"#;

fn judge_on(payload: &str, filter: &str) -> Result<bool, String> {
    let entry = sample_entry(&[("payload", payload), ("amount", "25"), ("note", "[x] secret")]);
    let filter = Jq::parse(filter).unwrap_or_else(|error| panic!("{filter:.80}: {error}"));
    filter.wants(&entry).map_err(|error| error.to_string())
}

#[test]
fn an_expression_sees_fields_and_the_json_in_them() {
    for filter in [
        r#".payload.type == "order" or .payload.cents > 100"#,
        r#"select(.payload.user.name == "Ann \"A\"")"#,
        r#".payload | has("gone") and (.tags | index("b") == 1)"#,
        r#"has("note") and (has("id") | not) and .missing == null and .payload.a.b == null"#,
        r#"any(.payload.tags[]; . == "b") and (.payload.type | test("^ref") and IN("a", "refund"))"#,
        r#". as $e | .payload.tags[] | . == "b" and $e.amount == "25""#,
        r#".fields.payload | fromjson | .type == "refund""#,
        r#".id == "1000-1" and .time == "1970-01-01T00:00:01.000Z" and .stream == "s""#,
        r#"if .note | startswith("[x]") then "\(.amount)!" == "25!" end"#,
        r#"[paths] | length > 5"#,
        ".payload.id == 12345678901234567891 and .payload.id != 12345678901234567890",
        r#".payload.rate == 1.5 and (.payload.rate | tostring) == "1.50""#,
        r#".amount < 100 and .amount == 25 and .amount * 2 == 50 and .amount != "25.0""#,
        "(.amount | tonumber) - 1 == 24 and reduce (1, 2) as $n (0; . + $n) == 3",
    ] {
        assert_eq!(judge_on(PAYLOAD, filter), Ok(true), "{filter}");
    }
    for filter in [".amount > 100", ".payload.gone", "empty", ".note.x?", "select(false) | true"] {
        assert_eq!(judge_on(PAYLOAD, filter), Ok(false), "{filter}");
    }
}

#[test]
fn functions_take_numeric_text_as_the_operators_do() {
    for filter in [
        r#".amount | IN(24, 25) and IN("25") and (IN("25.0", 26) | not)"#,
        "IN(.amount; 25)",
        ".amount as $n | [24, 25] | index($n) == 1 and contains([$n]) and (contains([26]) | not)",
        r#"([.amount] | inside([24, 25])) and (["abc", 1] | contains(["b"]))"#,
        r#"[.amount, "100"] | add == 125 and max == 100 and min == 25 and sort[0] == "25""#,
        r#"("-2.5" | abs == 2.5 and floor == -3 and ceil == -2) and (["a", "1"] | add) == "a1""#,
        r#".note | index("x") == 1 and contains("secret")"#,
    ] {
        assert_eq!(judge_on(PAYLOAD, filter), Ok(true), "{filter}");
    }
}

#[test]
fn regular_expressions_know_unicode() {
    for filter in [
        r#"test("MÜLLER"; "i") and test("(?i)^MÜ") and (test("MÜLLER") | not)"#,
        r#"test("^\\w+ \\p{Lu}") and (test("\\bller") | not) and test("M"; null)"#,
        r#"[match("l+|ö"; "g") | .offset, .length] == [2, 2, 8, 1]"#,
        r#"capture("(?<last>\\w+) (?<first>\\w+)") == {last: "Müller", first: "Jörg"}"#,
        r#"gsub("(?<v>[ÜÖ])"; "<\(.v)>"; "i") == "M<ü>ller J<ö>rg" and sub("l"; "") == "Müler Jörg""#,
        r#"[splits(" ")] == ["Müller", "Jörg"] and [scan("\\w+")] == ["Müller", "Jörg"]"#,
    ] {
        assert_eq!(judge_on("Müller Jörg", &format!(".payload | {filter}")), Ok(true), "{filter}");
    }
}

#[test]
fn an_error_names_its_cause_and_no_value() {
    for (filter, cause) in [
        (".note.x == 1", "field note is not valid JSON"),
        (".note | .x", "no JSON object"),
        (".note + 1", "no number"),
        (".note * 10000000000", "no number"),
        (".note | tonumber", "no number"),
        (".note | floor", "is no number"),
        (r#".note | test("(" + .)"#, "regular expression"),
        (".note | error", "raised an error"),
    ] {
        let error = judge_on(PAYLOAD, filter).unwrap_err();
        assert!(error.contains(cause) && !error.contains("secret"), "{filter}: {error}");
    }
}

#[test]
fn a_bad_or_endless_expression_is_refused() {
    for (filter, cause) in [
        ("", "expected term"),
        (".a == 'x'", "double quotes"),
        (".a == refund", r#"text as "refund""#),
        (r#".a = "x""#, "write =="),
        ("def f: f; f", "for ever"),
        ("[repeat(1)]", "for ever"),
        ("now > 1", "another run"),
        ("$ENV.HOME", "no variable $ENV"),
        ("input", "no function"),
        (r#".a | test("(")"#, "unclosed group"),
        (r#".a | test("a(?=b)")"#, "look-around"),
        (r#".a | gsub("a"; "b"; "q")"#, "flags"),
        (&format!("{}1{}", "[".repeat(8000), "]".repeat(8000)), "nested"),
        (&"(".repeat(16_000), "not valid jq"),
        (&format!("{}1", "- ".repeat(8000)), "nested"),
        (&format!("1{}", "|.".repeat(8000)), "nested"),
        (&"1,".repeat(9000), "16 KiB"),
    ] {
        let error = Jq::parse(filter).unwrap_err().to_string();
        assert!(error.contains(cause), "{filter:.40}: {error}");
    }
}

#[test]
fn work_is_bounded_whatever_the_expression() {
    for filter in [
        "try [range(1e18)] catch true".to_owned(),
        format!(".note{} | false", " | . + .".repeat(50)),
        format!("1{} | tojson", " | [., .]".repeat(50)),
        format!("99999999999{} | false", " | . * .".repeat(50)),
        "reduce range(100000) as $n (1; [.])".to_owned(),
        r#""[" + ([range(9000) | "["] | add) | fromjson"#.to_owned(),
    ] {
        let error = judge_on(PAYLOAD, &filter).unwrap_err();
        assert!(error.contains("too much") || error.contains("no number or JSON"), "{error}");
    }
}

#[test]
fn the_deepest_expression_runs_on_the_deepest_payload() {
    let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    let filter =
        format!(".payload | {}(flatten, .., tojson){}", "first(".repeat(55), ")".repeat(55));
    assert_eq!(judge_on(&nested(128), &filter), Ok(true));
    assert!(judge_on(&nested(100_000), ".payload").unwrap_err().contains("nested"));
    assert!(
        judge_on(&format!("[{}]", "9".repeat(5000)), ".payload").unwrap_err().contains("digits")
    );
    let choices: Vec<_> = (0..900).map(|n| format!(".amount=={}", 900 - n)).collect();
    assert_eq!(judge_on("", &choices.join(" or ")), Ok(true));
}
