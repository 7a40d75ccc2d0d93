package cli

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
	clientspdy "k8s.io/client-go/transport/spdy"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"deckhand/internal/terminal"
)

func logsCommand() *cobra.Command {
	s := newSession(&cobra.Command{
		Use: "logs POD|WORKLOAD", Short: "Print a container's log", Args: cobra.ExactArgs(1),
		Long:    "With no cluster it also takes a workload, such as deploy/web, a job of a CronJob, or a past pod that deckhand why lists.",
		Example: "  deckhand logs web --follow\n  deckhand logs -n kube-system etcd --previous --tail 20",
	}).withNamespace(false).withPodCompletion()
	flags := s.Flags()
	container := s.containerFlag()
	follow := flags.BoolP("follow", "f", false, "Keep printing as the log is written.")
	previous := flags.BoolP("previous", "p", false, "Print the log of the container's previous instance.")
	timestamps := flags.Bool("timestamps", false, "Begin each line with its time.")
	raw := flags.Bool("raw", false, "Keep terminal escapes and control characters.")
	tail := flags.Int("tail", -1, "Print only this many of the last lines.")
	since := flags.Duration("since", 0, "Print only what is newer than this, such as 5m.")
	s.RunE = func(_ *cobra.Command, args []string) error {
		log, err := s.openLog(args[0], logRequest{*container, *follow, *previous, *timestamps, *tail, *since})
		if err != nil {
			return err
		}
		defer func() { _ = log.Close() }()
		if *raw {
			_, err = io.Copy(s.OutOrStdout(), log)
		} else {
			err = copySanitized(s.OutOrStdout(), log)
		}
		if s.Context().Err() != nil {
			return nil
		}
		return err
	}
	return s.Command
}

type logRequest struct {
	container                    string
	follow, previous, timestamps bool
	tail                         int // negative for all lines
	since                        time.Duration
}

func (s *session) openLog(name string, request logRequest) (io.ReadCloser, error) {
	pod, past := s.logSource(name, request.previous)
	if past != nil {
		return s.openPastLog(past, request)
	}
	log, err := s.openContainerLog(pod, request)
	if err != nil && (!request.previous || !s.hasRunningContainer(pod)) {
		// A job's pod is deleted as soon as it ends, and its containers go before the pod does.
		if past := s.deletedPod(pod); past != nil {
			return s.openPastLog(past, request)
		}
	}
	return log, err
}

func (s *session) openContainerLog(pod string, request logRequest) (io.ReadCloser, error) {
	path, err := s.containerPath(pod, request.container)
	if err != nil {
		return nil, err
	}
	query := url.Values{
		"follow": {strconv.FormatBool(request.follow)}, "previous": {strconv.FormatBool(request.previous)}, "timestamps": {strconv.FormatBool(request.timestamps)},
	}
	if request.tail >= 0 {
		query.Set("tailLines", strconv.Itoa(request.tail))
	}
	if request.since > 0 {
		query.Set("sinceSeconds", strconv.Itoa(int(max(request.since/time.Second, 1))))
	}
	return s.open(s.Context(), http.MethodGet, "/containerLogs/"+path, query, nil)
}

func copySanitized(out io.Writer, in io.Reader) error {
	lines := bufio.NewReaderSize(in, 64<<10)
	for {
		line, err := lines.ReadSlice('\n')
		if _, err := io.WriteString(out, terminal.Sanitize(string(line))); err != nil {
			return err
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
}

func execCommand() *cobra.Command {
	s := newSession(&cobra.Command{
		Use: "exec POD|WORKLOAD -- COMMAND [ARG...]", Short: "Run a command in a container, and exit with its code", Args: cobra.MinimumNArgs(2),
		Example: "  deckhand exec web -- ls /data\n  deckhand exec -it web -- sh",
	}).withNamespace(false).withPodCompletion()
	container := s.containerFlag()
	stdin := s.Flags().BoolP("stdin", "i", false, "Pass on standard input.")
	tty := s.Flags().BoolP("tty", "t", false, "Give it a terminal.")
	s.RunE = func(_ *cobra.Command, args []string) error {
		path, err := s.containerPath(args[0], *container)
		if err != nil {
			return err
		}
		query := url.Values{v1.ExecCommandParam: args[1:], v1.ExecStdoutParam: {"1"}}
		streams := remotecommand.StreamOptions{Stdout: s.OutOrStdout(), Tty: *tty}
		if *stdin {
			streams.Stdin = s.InOrStdin()
			query[v1.ExecStdinParam] = []string{"1"}
		}
		if *tty {
			query.Set(v1.ExecTTYParam, "1")
		} else {
			streams.Stderr = s.ErrOrStderr()
			query.Set(v1.ExecStderrParam, "1")
		}
		if *tty && *stdin && terminal.IsTerminal(os.Stdin) {
			state, err := term.MakeRaw(int(os.Stdin.Fd()))
			if err != nil {
				return err
			}
			defer func() { _ = term.Restore(int(os.Stdin.Fd()), state) }()
			streams.TerminalSizeQueue = newSizeQueue()
		}
		return s.stream(s.Context(), &url.URL{Scheme: "http", Host: "agent", Path: "/exec/" + path, RawQuery: query.Encode()}, streams)
	}
	return s.Command
}

func (s *session) stream(ctx context.Context, target *url.URL, streams remotecommand.StreamOptions) error {
	transport, err := spdy.NewRoundTripperWithConfig(spdy.RoundTripperConfig{UpgradeTransport: &http.Transport{DialContext: s.dial}})
	if err != nil {
		return err
	}
	executor, err := remotecommand.NewSPDYExecutorForTransports(transport, clientspdy.NewUpgraderForStreaming(transport), http.MethodPost, target)
	if err != nil {
		return err
	}
	err = executor.StreamWithContext(ctx, streams)
	if exit, is := errors.AsType[exec.CodeExitError](err); is {
		return exitCode(exit.Code)
	} else if err != nil {
		return errors.New(terminal.Sanitize(err.Error()))
	}
	return nil
}

// A sizeQueue reports the terminal's size, at first and after each change.
type sizeQueue chan os.Signal

func newSizeQueue() sizeQueue {
	w := make(sizeQueue, 1)
	w <- syscall.SIGWINCH
	signal.Notify(w, syscall.SIGWINCH)
	return w
}

func (w sizeQueue) Next() *remotecommand.TerminalSize {
	<-w
	width, height, err := term.GetSize(int(os.Stdin.Fd()))
	if err != nil {
		return nil
	}
	return &remotecommand.TerminalSize{Width: uint16(width), Height: uint16(height)}
}
