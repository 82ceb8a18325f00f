"""Tests of Publisher and Subscriber, and of their parts."""
