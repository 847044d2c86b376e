permit (principal, action, resource);

@id("production-needs-a-person")
@reason("Only people deploy to production.")
forbid (principal, action == Action::"ToolCall::exec", resource)
when { context.args.contains("production") };
