//! Addresses without their secrets, for showing and storing.

/// A URL, with or without a scheme, or a PostgreSQL connection string, with `***` for its password.
pub(crate) fn without_password(text: &str) -> String {
    let is_password =
        |setting: &str| setting.split_once('=').is_some_and(|(name, _)| name.contains("pass"));
    let hide = |setting: &str| match setting.split_once('=') {
        Some((name, _)) if is_password(setting) => format!("{name}=***"),
        _ => setting.to_owned(),
    };
    if !text.contains('?') && text.split(' ').any(is_password) {
        let settings = shlex::split(text).unwrap_or_default();
        return settings.iter().map(|setting| hide(setting)).collect::<Vec<_>>().join(" ");
    }
    let (scheme, rest) = split_scheme(text);
    let login =
        rest.rsplit_once('@').and_then(|(login, place)| Some((login.split_once(':')?.0, place)));
    let rest = login.map_or_else(|| rest.to_owned(), |(user, place)| format!("{user}:***@{place}"));
    let Some((place, query)) = rest.split_once('?') else { return format!("{scheme}{rest}") };
    format!("{scheme}{place}?{}", query.split('&').map(hide).collect::<Vec<_>>().join("&"))
}

/// As [`without_password`], for a Redis URL. There the word of `redis://word@host` may be a password.
pub(crate) fn without_redis_password(url: &str) -> String {
    match split_scheme(url) {
        (scheme, rest)
            if let Some((login, place)) = rest.rsplit_once('@')
                && !login.contains([':', '?'])
                && !rest.starts_with('/') =>
        {
            without_password(&format!("{scheme}***@{place}"))
        }
        _ => without_password(url),
    }
}

/// An HTTP URL with `***` for its whole login, since a token often stands as the user.
pub(crate) fn without_login(url: &str) -> String {
    let (scheme, rest) = split_scheme(url);
    let authority = rest.split(['/', '?']).next().unwrap_or_default();
    authority.rfind('@').map_or_else(|| url.to_owned(), |at| format!("{scheme}***{}", &rest[at..]))
}

pub(crate) fn without_query(url: &str) -> String {
    url.split_once('?').map_or_else(|| url.to_owned(), |(place, _)| format!("{place}?***"))
}

fn split_scheme(url: &str) -> (&str, &str) {
    url.split_at(url.find("://").map_or(0, |at| at + 3))
}
