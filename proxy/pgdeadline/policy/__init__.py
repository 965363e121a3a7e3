"""Tenants, their rules, and the arithmetic of budgets."""
