//! The flags that choose entries by what they hold.

use verdis::replay::Jq;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub(crate) struct FilterArgs {
    /// Take only entries with this value; repeatable, and all must hold. Here and in the other flags,
    /// FIELD can be a path into JSON, such as payload.type
    #[arg(long = "where", value_name = "FIELD=VALUE", value_parser = condition)]
    pub(crate) conditions: Vec<(String, String)>,
    /// Take only entries for which this jq expression holds, such as '.payload.type == "refund" or
    /// .payload.cents > 100'; repeatable, and all must hold
    #[arg(long, value_name = "JQ")]
    pub(crate) filter: Vec<Jq>,
    /// A field or path that entries may lack; repeatable. --sql binds NULL for it, and a filter may
    /// name it although no entry has it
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
