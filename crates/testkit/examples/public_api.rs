//! Prints a line per public item in rustdoc's JSON, for `scripts/api`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).ok_or("usage: public_api RUSTDOC-JSON")?;
    print!("{}", public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?);
    Ok(())
}
