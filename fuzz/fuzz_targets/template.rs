//! A template lists exactly the names that it uses, and puts each value in as it is.
#![no_main]

use std::convert::Infallible;

use verdis::internal::{Argument, Template, TemplateParts};
use verdis::template::CommandTemplate;

/// Everything that means something in a template or a command file.
const VALUE: &str = "{{a}} \"'\\\r\n; FLUSHALL";

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(template) = Template::parse(text) {
        let mut written = Vec::new();
        let name =
            |index: usize| Ok::<_, Infallible>(format!("{{{{{}}}}}", template.names()[index]));
        let Ok(()) = template.text().fill(&mut written, name);
        assert!(Template::parse(str::from_utf8(&written).unwrap()).unwrap() == template);
    }

    let Ok(template) = CommandTemplate::parse(text) else { return };
    assert!(template.arguments().next().and_then(Argument::literal).is_some());
    let mut used: Vec<_> = template.arguments().flat_map(Argument::names).collect();
    used.sort_unstable();
    used.dedup();
    assert_eq!(used, Vec::from_iter(0..template.names().len()));
    for argument in template.arguments() {
        let [bare, filled] = ["", VALUE].map(|value| {
            let mut bytes = Vec::new();
            let Ok(()) = argument.fill(&mut bytes, |_| Ok::<_, Infallible>(value));
            bytes
        });
        assert_eq!(filled.len(), bare.len() + argument.names().count() * VALUE.len());
    }
});
