//! The flags that choose entries by what they hold.

use verdis::replay::Replay;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(crate) struct FilterArgs {
    /// Take only entries with this value; repeatable, and all must hold
    #[arg(long = "where", value_name = "FIELD=VALUE", value_parser = condition)]
    conditions: Vec<(String, String)>,
}

impl FilterArgs {
    pub(crate) fn apply(&self, replay: Replay) -> Replay {
        let conditions = self.conditions.iter();
        conditions.fold(replay, |replay, (field, value)| replay.field_equals(field, value))
    }
}

fn condition(text: &str) -> Result<(String, String), String> {
    let (field, value) = text.split_once('=').ok_or("write FIELD=VALUE")?;
    if field.ends_with(['!', '<', '>', '~']) {
        return Err("only = is supported; write FIELD=VALUE".to_owned());
    }
    Ok((field.to_owned(), value.to_owned()))
}
