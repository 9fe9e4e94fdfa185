//! The flags that choose entries by what they hold.

use verdis::replay::Jq;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(crate) struct FilterArgs {
    /// Take only entries whose FIELD has this value. Repeat it to require several. In any option,
    /// FIELD can be a path into JSON, such as payload.type
    #[arg(long = "where", value_name = "FIELD=VALUE", value_parser = condition)]
    pub(crate) conditions: Vec<(String, String)>,
    /// Take only entries that match this jq expression, such as '.payload.cents > 100'. Repeat it
    /// to require several
    #[arg(long, value_name = "JQ")]
    pub(crate) filter: Vec<Jq>,
    /// Allow entries to lack this field or path; repeatable. --sql then binds NULL, and a filter
    /// can use the field even if no entry has it
    #[arg(long, value_name = "NAME")]
    pub(crate) optional: Vec<String>,
}

impl FilterArgs {
    pub(crate) fn chooses(&self) -> bool {
        !(self.conditions.is_empty() && self.filter.is_empty())
    }
}

fn condition(text: &str) -> Result<(String, String), String> {
    let (field, value) = text.split_once('=').ok_or("write FIELD=VALUE")?;
    if field.ends_with(['!', '<', '>', '~']) {
        return Err("only = is supported; write FIELD=VALUE, or use --filter".to_owned());
    }
    Ok((field.to_owned(), value.to_owned()))
}
