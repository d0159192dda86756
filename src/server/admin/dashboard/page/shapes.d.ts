// The parts of the admin API's answers that the page reads. Only the type checker loads this file.

export type Measure = number | null | undefined;
export type Role = "encode" | "prefill" | "decode" | "hybrid";
export type State = "pending" | "active" | "unhealthy" | "paused" | "draining";
export type Load = { requests: number; tokens: number; kv: number };

export interface ModelReadiness {
  state: string;
  ready: boolean;
  runnable: boolean;
  asleep?: boolean;
  reason?: string;
}

export interface Readiness extends ModelReadiness {
  models: Record<string, ModelReadiness>;
}

export interface Endpoint {
  url: string;
  rank: number | null;
  state: State;
  problem: string | null;
  load: Load;
  cache_view: "events" | "predicted";
}

export interface Instance {
  id: string;
  role: Role;
  serving_as: Role;
  switching_to: Role | null;
  movable: boolean;
  moves_requests_in_ms: number | null;
  state: State;
  source: string;
  models: string[];
  protocol: string | null;
  engine: string;
  group: string | null;
  hourly_price: Measure;
  warnings: string[];
  phase: string | null;
  reason: string | null;
  load: Load;
  endpoints: Endpoint[];
}

export interface Decision {
  at: string;
  from: number;
  to: number;
  reason: string;
}

export interface PoolEngine {
  id: string;
  stage: string;
}

export interface Pool {
  name: string;
  role: Role;
  model: string;
  launcher: string;
  min: number;
  max: number;
  wanted: number;
  starting: number;
  active: number;
  draining: number;
  reason: string;
  blocked: boolean;
  startup_seconds: Measure;
  decisions: Decision[];
  engines: PoolEngine[];
}

export interface Alias {
  name: string;
  models: Record<string, number>;
  targets: { model: string; runnable: boolean; share: number }[];
  problem: string | null;
}

export interface Fleet {
  instances: Instance[];
  unscheduled: { id: string; source: string; role: Role | null; phase: string; reason: string | null }[];
  moves: { instance: string; to: Role; at_ms: number; reason: string; cached_tokens_lost: number }[];
  saves_changes: boolean;
  sources: { name: string; ok: boolean; error: string | null }[];
}

export interface InstanceFigures {
  legs: number;
  failed_legs: number;
  handoffs_missing: number;
  mean_prefill_ms: Measure;
  mean_itl_ms: Measure;
  kv_cache_occupancy: Measure;
  engine_running: Measure;
  engine_waiting: Measure;
  preemptions: Measure;
}

/** The figures that both the window and each point of the history have. */
export interface Charted {
  request_arrival_rate: Measure;
  throughput_tps: Measure;
  queue_depth: Measure;
  active_requests: Measure;
  p50_ttft_ms: Measure;
  p99_ttft_ms: Measure;
  p50_itl_ms: Measure;
  p99_itl_ms: Measure;
  cache_hit_rate: Measure;
  predicted_cache_hit_rate: Measure;
  kv_cache_occupancy: Measure;
}

export interface Point extends Charted {
  at_ms: number;
}

export interface Stats extends Charted {
  version: string;
  uptime_seconds: number;
  window_seconds: number;
  targets: { ttft_ms: number; itl_ms: number };
  requests: Measure;
  slo_compliance_rate: Measure;
  error_rate: Measure;
  estimated_cost_per_1k: Measure;
  suggested_prefill: Measure;
  suggested_decode: Measure;
  suggested_hybrid: Measure;
  totals: { served: number };
  findings: { severity: "warning" | "critical"; model: string | null; message: string; advice: string | null }[];
  instances: Record<string, InstanceFigures | undefined>;
  history: Point[];
}

export interface RequestRecord {
  id: string;
  key: number;
  tenant: string;
  client_request_id: string | null;
  trace_id: string | null;
  status: "pending" | "running" | "stopped" | "succeeded" | "failed";
  outcome: string | null;
  http_status: number | null;
  error: string | null;
  model: string | null;
  route: string;
  stream: boolean;
  started_at_ms: number;
  duration_ms: number;
  queue_ms: Measure;
  ttft_ms: Measure;
  mean_itl_ms: Measure;
  instances: Partial<Record<Role, string>>;
  reason: string | null;
  split: boolean | null;
  split_reason: string | null;
  attempts: number;
  retries: number;
  resumes: number;
  not_resumed: string | null;
  tokens: Record<"prompt" | "estimated_prompt" | "cached" | "predicted_cached" | "output", Measure>;
  timeline: Span[];
  omitted_spans: number;
}

export interface RequestList {
  requests: RequestRecord[];
  total: number;
  max_key: number | null;
}

export interface Tenant {
  name: string;
  requests: number;
  rejected: number;
  prompt_tokens: number;
  cached_tokens: number;
  output_tokens: number;
}

export type Span = { start_ms: number; end_ms: number | null } & (
  | { kind: "queue" | "first_token" | "end" }
  | { kind: "resume"; method: string }
  | { kind: "placed"; reason: string }
  | { kind: "retry"; cause: string }
  | { kind: "leg"; role: Role; instance: string; rank: number | null; result: string; error: string | null }
);

export interface Settings {
  policy: string;
  batch_cap: number | null;
  kv_budget_fraction: number | null;
  prefill_decode_split: string;
  priority_routing: boolean;
}
