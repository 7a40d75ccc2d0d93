package config

import (
	"errors"
	"flag"
	"io"
	"log/slog"
	"math"
	"path"
	"strconv"

	"github.com/go-logr/logr"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"
)

// ApplyLogging sets up klog, for the whole process. JSON lines go to out.
func (c *Config) ApplyLogging(out io.Writer) error {
	if c.Logging.Format == "json" {
		// klog still decides what is verbose, so the level can change at run time.
		klog.SetLogger(jsonLogger(out))
	}
	var flags flag.FlagSet
	klog.InitFlags(&flags)
	return errors.Join(flags.Set("v", strconv.Itoa(int(c.Logging.Verbosity))),
		flags.Set("vmodule", logsapi.VModuleConfigurationPflag(&c.Logging.VModule).String()))
}

// jsonLogger writes the keys that Kubernetes' log parsers expect: ts in
// milliseconds, caller, msg, and v on every line that is not an error.
func jsonLogger(out io.Writer) logr.Logger {
	rename := func(groups []string, attr slog.Attr) slog.Attr {
		if len(groups) > 0 {
			return attr
		}
		if attr.Key == slog.TimeKey && attr.Value.Kind() == slog.KindTime {
			return slog.Float64("ts", float64(attr.Value.Time().UnixMicro())/1000)
		}
		if attr.Value.Kind() == slog.KindDuration {
			return slog.String(attr.Key, attr.Value.String())
		}
		switch value := attr.Value.Any().(type) {
		case slog.Level:
			if value >= slog.LevelError {
				return slog.Attr{}
			}
			return slog.Int("v", max(-int(value), 0))
		case *slog.Source:
			return slog.String("caller", path.Base(path.Dir(value.File))+"/"+path.Base(value.File)+":"+strconv.Itoa(value.Line))
		}
		return attr
	}
	return logr.FromSlogHandler(slog.NewJSONHandler(out, &slog.HandlerOptions{AddSource: true, Level: slog.Level(math.MinInt), ReplaceAttr: rename}))
}
