package stats

import (
	"bufio"
	"compress/gzip"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
)

// A metricWriter collects one metric family at a time, and has expfmt write it.
//
// It does without a prometheus.Registry, which would build, sort and check the
// labels of every series: for 100 pods that takes 35 ms of CPU against 7.
type metricWriter struct {
	out     *bufio.Writer
	current *dto.MetricFamily
	series  []*series // Each family uses them again.
}

// A series has room for all that its metric points to.
type series struct {
	metric  dto.Metric
	counter dto.Counter
	gauge   dto.Gauge
	value   float64
	at      int64
}

// labels are shared by all the series of one subject, and never modified.
type labels []*dto.LabelPair

// with returns a copy with more pairs of name and value.
func (l labels) with(pairs ...string) labels {
	all := append(make(labels, 0, len(l)+len(pairs)/2), l...)
	for pair := range slices.Chunk(pairs, 2) {
		all = append(all, &dto.LabelPair{Name: new(pair[0]), Value: new(strings.ToValidUTF8(pair[1], "?"))})
	}
	return all
}

func serveMetrics(w http.ResponseWriter, r *http.Request, write func(*metricWriter)) {
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	var body io.Writer = w
	if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
		w.Header().Set("Content-Encoding", "gzip")
		packer, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // The level is valid.
		defer func() { _ = packer.Close() }()
		body = packer
	}
	p := &metricWriter{out: bufio.NewWriterSize(body, 32<<10)}
	write(p)
	p.endFamily()
	_ = p.out.Flush() // It fails only if the client has gone.
}

// family starts a metric family, which is left out if it gets no sample. Its name
// tells whether it is a counter, except for two that cAdvisor named otherwise.
func (p *metricWriter) family(name, help string) {
	p.endFamily()
	kind := dto.MetricType_GAUGE
	if strings.HasSuffix(name, "_total") && name != "container_fs_inodes_total" || name == "container_memory_failcnt" {
		kind = dto.MetricType_COUNTER
	}
	p.current = &dto.MetricFamily{Name: &name, Help: &help, Type: &kind}
}

func (p *metricWriter) endFamily() {
	if len(p.current.GetMetric()) > 0 {
		_, _ = expfmt.MetricFamilyToText(p.out, p.current) // It fails only if the client has gone.
	}
	p.current = nil
}

// sample adds one series to the current family, with a timestamp unless at is zero.
func (p *metricWriter) sample(l labels, value float64, at time.Time) {
	if len(p.current.Metric) == len(p.series) {
		p.series = append(p.series, new(series))
	}
	s := p.series[len(p.current.Metric)]
	*s = series{value: value, at: at.UnixMilli()}
	s.metric.Label = l
	if p.current.GetType() == dto.MetricType_COUNTER {
		s.metric.Counter, s.counter.Value = &s.counter, &s.value
	} else {
		s.metric.Gauge, s.gauge.Value = &s.gauge, &s.value
	}
	if !at.IsZero() {
		s.metric.TimestampMs = &s.at
	}
	p.current.Metric = append(p.current.Metric, &s.metric)
}

// single writes a family of one series with no labels.
func (p *metricWriter) single(name, help string, value float64) {
	p.family(name, help)
	p.sample(nil, value, time.Time{})
}

func unixSeconds(t time.Time) float64 { return float64(t.UnixMilli()) / 1e3 }

func failed(err error) float64 {
	if err != nil {
		return 1
	}
	return 0
}
