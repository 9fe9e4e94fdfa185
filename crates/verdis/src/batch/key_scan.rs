//! SCAN over every master.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::connection::Request;
use crate::context::Context;
use crate::resp::Reply;
use crate::topology::Node;
use crate::verdict::Error;

/// The keys of every master that match a pattern. Get it from
/// [`Client::scan_masters`](crate::Client::scan_masters).
///
/// ```no_run
/// # async fn example(client: verdis::Client) -> Result<(), verdis::Error> {
/// let mut keys = client.scan_masters("orders:*");
/// while let Some(key) = keys.next().await {
///     println!("{}", key?.escape_ascii());
/// }
/// # Ok(()) }
/// ```
#[must_use = "nothing is read until `next` is called"]
pub struct KeyScan {
    context: Arc<Context>,
    pattern: Vec<u8>,
    is_for_streams: bool,
    /// The masters that are left, the present one last. `None` before the first page.
    masters: Option<Vec<Arc<Node>>>,
    cursor: Vec<u8>,
    page: VecDeque<Vec<u8>>,
}

impl KeyScan {
    pub(crate) fn new(context: Arc<Context>, pattern: &[u8]) -> Self {
        Self {
            context,
            pattern: pattern.to_vec(),
            is_for_streams: false,
            masters: None,
            cursor: b"0".to_vec(),
            page: VecDeque::new(),
        }
    }

    pub(crate) fn of_streams(context: Arc<Context>, pattern: &[u8]) -> Self {
        Self { is_for_streams: true, ..Self::new(context, pattern) }
    }

    /// The next key. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<Result<Vec<u8>, Error>> {
        while self.page.is_empty()
            && self.masters.as_ref().is_none_or(|masters| !masters.is_empty())
        {
            if let Err(error) = self.read_page().await {
                self.masters = Some(Vec::new());
                return Some(Err(error));
            }
        }
        self.page.pop_front().map(Ok)
    }

    async fn read_page(&mut self) -> Result<(), Error> {
        if self.masters.is_none() {
            self.masters = Some(self.context.topology.routes().await?.masters().to_vec());
        }
        let masters = self.masters.get_or_insert_default();
        let Some(node) = masters.last() else { return Ok(()) };
        let mut words =
            vec![&b"SCAN"[..], &self.cursor, b"MATCH", &self.pattern, b"COUNT", b"1000"];
        words.extend([&b"TYPE"[..], b"stream"].into_iter().filter(|_| self.is_for_streams));
        let delivery = node.ask(&Request::of(words)).await?;
        let mut parts = delivery.first("SCAN")?.elements();
        let cursor = parts.next().and_then(Reply::as_bytes);
        self.cursor = cursor.ok_or_else(|| Error::unexpected("SCAN"))?.to_vec();
        let keys = parts.flat_map(Reply::elements).filter_map(Reply::as_bytes);
        self.page.extend(keys.map(<[u8]>::to_vec));
        masters.pop_if(|_| self.cursor == b"0");
        Ok(())
    }
}

redacted_debug!(KeyScan);
