//! The command to paste after a run that did not finish.

use crate::output::say;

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

/// Returns the command, and whether a secret was hidden in it.
fn rewrite(
    mut arguments: impl Iterator<Item = String>,
    without: &[&str],
    with: &[&str],
) -> (String, bool) {
    let (mut words, mut hides) = (vec!["verdis".to_owned()], false);
    let mut program = Vec::new();
    while let Some(argument) = arguments.next() {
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
        } else {
            let shown = without_password(&argument);
            hides |= shown != argument;
            words.push(shown);
        }
    }
    words.extend(with.iter().map(|&word| word.to_owned()).chain(program));
    (shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default(), hides)
}

/// A URL with its password, in the authority or the query, replaced by `***`.
pub(crate) fn without_password(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.to_owned() };
    let rest = match rest
        .rsplit_once('@')
        .and_then(|(login, place)| Some((login.split_once(':')?.0, place)))
    {
        Some((user, place)) => format!("{user}:***@{place}"),
        None => rest.to_owned(),
    };
    let Some((place, query)) = rest.split_once('?') else { return format!("{scheme}://{rest}") };
    let hide = |pair: &str| match pair.split_once('=') {
        Some((name, _))
            if ["pass", "token", "secret", "key", "sig"]
                .iter()
                .any(|word| name.to_ascii_lowercase().contains(word)) =>
        {
            format!("{name}=***")
        }
        _ => pair.to_owned(),
    };
    format!("{scheme}://{place}?{}", query.split('&').map(hide).collect::<Vec<_>>().join("&"))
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
}
