package certs

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
)

// expiredError returns an error if certificate has expired, and nil if it is valid or nil.
func expiredError(certificate *tls.Certificate, kind, file, remedy string) error {
	if certificate == nil || usable(certificate) {
		return nil
	}
	return fmt.Errorf("the %s certificate in %s expired at %s; %s", kind, file, certificate.Leaf.NotAfter.Format(time.RFC3339), remedy)
}

// expiredIn is expiredError for the certificate that a kubeconfig holds or names.
func (c *Client) expiredIn(kubeconfig *rest.Config, remedy string) error {
	given, _, _ := certificateIn(kubeconfig) // One that cannot be read is not known to have expired.
	return expiredError(given, "client", cmp.Or(kubeconfig.CertFile, c.config.Kubeconfig), remedy)
}

// Expired returns an error that names the file, if the node's client certificate has expired.
func (c *Client) Expired() error {
	if c.renewer == nil {
		if c.rest.CertFile == "" {
			return c.expiredIn(c.rest, "renew it, and restart the agent")
		}
		return c.expiredIn(c.rest, "renew it")
	}
	current := c.renewer.current.Load()
	if usable(current) {
		return nil
	}
	remedy := "renew it, or give a --bootstrap-kubeconfig"
	if c.config.BootstrapKubeconfig != "" {
		remedy = "renew it, or have a valid token in " + c.config.BootstrapKubeconfig
	}
	err := expiredError(current, "client", c.renewer.store.currentPath(), remedy)
	if own, readErr := readKubeconfig(c.config, "--kubeconfig", c.config.Kubeconfig); readErr == nil {
		return cmp.Or(c.expiredIn(own, remedy), err)
	}
	return err
}

// Expired returns an error that names the file, if the certificate that is served has expired.
func (s *Serving) Expired() error {
	var stored *tls.Certificate
	if s.renewer != nil {
		stored = s.renewer.current.Load()
		if usable(stored) || s.files == nil {
			return expiredError(stored, "serving", s.renewer.store.currentPath(), "approve the node's signing request")
		}
	}
	if s.selfSigned != nil {
		return nil // Its clients do not verify it.
	}
	given, _ := s.files.get() // One that cannot be read is not known to have expired.
	return expiredError(given, "serving", s.files.paths[0], "replace it")
}

// logExpiry logs, now and hourly, a certificate that has expired and that the agent does not renew.
func logExpiry(ctx context.Context, expired func() error) {
	for ctx.Err() == nil {
		if err := expired(); err != nil {
			klog.FromContext(ctx).Error(err, "A certificate has expired")
		}
		sleepBounded(ctx, maxSleep, nil)
	}
}
