package nodeapi

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
)

const plainText = "text/plain; charset=utf-8"

func (s *Server) configz(w http.ResponseWriter, _ *http.Request) error {
	shown := s.options.Config.KubeletConfiguration
	shown.SetGroupVersionKind(kubeletv1beta1.SchemeGroupVersion.WithKind("KubeletConfiguration"))
	if strings.ContainsAny(shown.StaticPodURL, "@?") { // A login or a query may be a credential.
		shown.StaticPodURL = "<masked>"
	}
	shown.StaticPodURLHeader = map[string][]string{}
	for name := range s.options.Config.StaticPodURLHeader {
		shown.StaticPodURLHeader[name] = []string{"<masked>"} // They are usually credentials.
	}
	return replyJSON(w, struct {
		Config kubeletv1beta1.KubeletConfiguration `json:"kubeletconfig"`
	}{shown})
}

// run runs a command to its end, and replies with both of its outputs.
func (s *Server) run(w http.ResponseWriter, r *http.Request) error {
	_, id, err := s.findRunning(r)
	if err != nil {
		return err
	}
	result, err := s.options.Runtime.ExecSync(r.Context(), &cri.ExecSyncRequest{ContainerId: id, Cmd: strings.Split(r.URL.Query().Get("cmd"), " ")})
	if err != nil {
		return fmt.Errorf("run the command: %w", err)
	}
	if code := result.GetExitCode(); code != 0 {
		return statusErrorf(http.StatusInternalServerError, "the command exited with %d: %s", code, result.GetStderr())
	}
	return reply(w, plainText, append(result.GetStdout(), result.GetStderr()...))
}

func (s *Server) checkpoint(w http.ResponseWriter, r *http.Request) error {
	pod, id, err := s.findRunning(r)
	if err != nil {
		return err
	}
	ctx := r.Context()
	seconds := uint64(0)
	if given := r.URL.Query().Get("timeout"); given != "" {
		seconds, err = strconv.ParseUint(given, 10, 31)
		if err != nil {
			return statusErrorf(http.StatusBadRequest, "timeout must be a whole number of seconds")
		}
	}
	if seconds > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(seconds)*time.Second)
		defer cancel()
	}
	// An archive holds the container's memory, secrets included.
	dir := filepath.Join(s.options.Config.RootDir, "checkpoints")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	name := r.PathValue("container")
	archive := filepath.Join(dir, fmt.Sprintf("checkpoint-%s_%s-%s-%s.tar", pod.Name, pod.Namespace, name, time.Now().Format(time.RFC3339)))
	if _, err := s.options.Runtime.CheckpointContainer(ctx, &cri.CheckpointContainerRequest{ContainerId: id, Location: archive, Timeout: int64(seconds)}); err != nil {
		return fmt.Errorf("checkpoint container %q: %w", name, err)
	}
	return replyJSON(w, struct {
		Items []string `json:"items"`
	}{[]string{archive}})
}

func (s *Server) nodeLogs(w http.ResponseWriter, r *http.Request) error {
	if r.URL.Path == "/logs" {
		http.Redirect(w, r, "/logs/", http.StatusMovedPermanently)
		return nil
	}
	if c := s.options.Config; r.URL.Query().Has("query") && *c.EnableSystemLogQuery && c.Gate("NodeLogQuery") {
		return s.queryLogs(w, r)
	}
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(stallTimeout)) // It fails only once the client has gone.
	// A log that looks like HTML must not run in an administrator's browser.
	w.Header().Set("Content-Security-Policy", "sandbox")
	http.StripPrefix("/logs", http.FileServer(http.Dir(s.options.LogDir))).ServeHTTP(w, r)
	return nil
}

func setLogLevel(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return statusErrorf(http.StatusRequestEntityTooLarge, "send only the level: %v", err)
	}
	text := strings.TrimSpace(string(body))
	var level klog.Level
	if strings.HasPrefix(text, "-") || level.Set(text) != nil {
		return statusErrorf(http.StatusBadRequest, "%q is not a log level; send a number such as 4", text)
	}
	klog.FromContext(r.Context()).Info("Changed the log level", "level", text)
	return reply(w, plainText, []byte("successfully set klog.logging.verbosity to "+text+"\n"))
}
