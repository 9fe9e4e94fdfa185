//! The command to paste after a run that did not finish.

use crate::output::say;
use crate::secrets::{without_login, without_password, without_query, without_redis_password};

/// Flags whose values are secret.
const SECRET: &[&str] = &["-a", "--pass", "--sentinel-pass", "--header", "--key-salt"];

/// Says `advice`, and this process's command line with the flags `without` replaced by `with`.
pub(crate) fn suggest(advice: &str, without: &[&str], with: &[&str]) {
    let arguments =
        std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let (command, hides) = rewrite(arguments, without, with);
    say(format_args!("{advice}{}:", if hides { " (put the secrets back for ***)" } else { "" }));
    say(format_args!("  {command}"));
}

/// For a flag whose value can hold a secret among other things, what takes it out.
fn hider(flag: &str) -> Option<fn(&str) -> String> {
    match flag {
        "-u" | "--url" | "--to-url" => Some(without_redis_password),
        "--db" => Some(without_password),
        "--sentinel" => {
            Some(|list| list.split(',').map(without_redis_password).collect::<Vec<_>>().join(","))
        }
        "--post" => Some(|url| without_query(&without_login(url))),
        _ => None,
    }
}

/// Returns the command, and whether a secret was hidden in it.
fn rewrite(
    mut arguments: impl Iterator<Item = String>,
    without: &[&str],
    with: &[&str],
) -> (String, bool) {
    let (mut words, mut hides) = (vec!["verdis".to_owned()], false);
    let mut program = Vec::new();
    while let Some(argument) = arguments.next() {
        // In `-3ca secret`, the flag that takes a value comes after switches that take none.
        let mut argument = argument;
        while argument.len() > 2
            && (argument.starts_with("-c") || argument.starts_with("-3"))
            && argument[2..].trim_start_matches(['c', '3']).starts_with(['a', 'u'])
        {
            words.push(format!("-{}", argument.remove(1)));
        }
        let flag =
            if argument.starts_with("--") { argument.split('=').next() } else { argument.get(..2) }
                .unwrap_or_default();
        if argument == "--" {
            program.push(argument);
            program.extend(arguments.by_ref());
        } else if without.contains(&flag) || SECRET.contains(&flag) {
            if flag == argument {
                arguments.next();
            }
            if !without.contains(&flag) {
                words.extend([flag.to_owned(), "***".to_owned()]);
                hides = true;
            }
        } else if let Some(hide) = hider(flag) {
            let (head, value) = argument
                .split_at(flag.len() + usize::from(argument[flag.len()..].starts_with('=')));
            let (head, value) = if flag == argument {
                words.push(flag.to_owned());
                ("", arguments.next().unwrap_or_default())
            } else {
                (head, value.to_owned())
            };
            hides |= hide(&value) != value;
            words.push(head.to_owned() + &hide(&value));
        } else {
            words.push(argument);
        }
    }
    words.extend(with.iter().map(|&word| word.to_owned()).chain(program));
    (shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default(), hides)
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_are_hidden_and_flags_replaced() {
        let line = "run f -a s1 -as2 --pass=s3 -u redis://me:s4@h --url=unix:///s?pass=s5&db=1 --lines 1-2 --lines=3";
        let (command, hides) =
            super::rewrite(line.split(' ').map(String::from), &["--lines"], &["--lines", "9-"]);
        let expected = "verdis run f -a '***' -a '***' --pass '***' -u 'redis://me:***@h' '--url=unix:///s?pass=***&db=1' --lines 9-";
        assert_eq!((command.as_str(), hides), (expected, true));
    }

    #[test]
    fn a_secret_is_found_in_a_bundle_of_short_flags() {
        let (command, _) =
            super::rewrite(["-3ca", "s", "-cus@h"].map(String::from).into_iter(), &[], &[]);
        assert_eq!(command, "verdis -3 -c -a '***' -c '-u***@h'");
    }

    #[test]
    fn every_form_of_address_loses_its_secret_and_nothing_else() {
        for (flag, value, expected) in [
            ("-u", "redis://s@h:1/2", "redis://***@h:1/2"),
            ("--to-url", "s@h", "***@h"),
            ("--sentinel", "s@a,rediss://s@b", "***@a,rediss://***@b"),
            ("--db", "postgres://me@h", "postgres://me@h"),
            ("-u", "me:s@h:1", "me:***@h:1"),
            ("-u", "unix:/s?user=me&pass=s", "unix:/s?user=me&pass=***"),
            ("--sentinel", "redis://:s@a,redis://:s@b", "redis://:***@a,redis://:***@b"),
            ("--db", "host=h password='s s' user=me", "host=h password=*** user=me"),
            ("--post", "http://s@h/x?code=s", "http://***@h/x?***"),
            ("--post", "http://h/@me", "http://h/@me"),
            ("--exec", "curl http://h:1/x -d @-", "curl http://h:1/x -d @-"),
        ] {
            let (command, _) =
                super::rewrite([flag, value].map(String::from).into_iter(), &[], &[]);
            assert_eq!(shlex::split(&command).unwrap(), ["verdis", flag, expected]);
        }
    }
}
