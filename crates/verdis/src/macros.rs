//! Trait implementations that several types share.

/// Implements `Debug` with only the named fields, so that no key, value or password is shown.
macro_rules! redacted_debug {
    ($type:ident $(, $field:ident)*) => {
        impl std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    };
}

/// Implements redis-rs's async connection trait for a type that has `query(batch, is_atomic)` and `database()`.
macro_rules! async_connection_like {
    ($type:ty) => {
        impl redis::aio::ConnectionLike for $type {
            fn req_packed_command<'a>(
                &'a mut self,
                command: &'a redis::Cmd,
            ) -> redis::RedisFuture<'a, redis::Value> {
                Box::pin(async move {
                    Ok(self.query(command.into(), false).await?.pop().unwrap_or(redis::Value::Nil))
                })
            }

            fn req_packed_commands<'a>(
                &'a mut self,
                pipeline: &'a redis::Pipeline,
                _offset: usize,
                _count: usize,
            ) -> redis::RedisFuture<'a, Vec<redis::Value>> {
                Box::pin(self.query(pipeline.into(), pipeline.is_transaction()))
            }

            fn get_db(&self) -> i64 {
                self.database()
            }
        }
    };
}
