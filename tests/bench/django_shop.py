"""The Django app that `real_app` serves. Its table is that of `app_sql`."""

import os

import django
import psycopg
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import models, transaction
from django.db.models import F
from django.http import JsonResponse
from django.urls import path

login = psycopg.conninfo.conninfo_to_dict(os.environ["DATABASE_URL"])
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
    SECRET_KEY="bench",
    MIDDLEWARE=[
        "pgdeadline.app.django.middleware.DeadlineMiddleware",
        "django.middleware.common.CommonMiddleware",
    ],
    PGDEADLINE={"timeout": 5},
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": login.pop("dbname"),
            "OPTIONS": login,
            "CONN_MAX_AGE": None,
        }
    },
)
django.setup()


class Order(models.Model):
    id = models.BigIntegerField(primary_key=True)
    customer_id = models.BigIntegerField()
    created_at = models.DateTimeField()
    updated_at = models.DateTimeField(auto_now=True)
    paid_at = models.DateTimeField(null=True)
    status = models.TextField()
    currency = models.TextField()
    subtotal = models.DecimalField(max_digits=12, decimal_places=2)
    tax_total = models.DecimalField(max_digits=12, decimal_places=2)
    shipping_total = models.DecimalField(max_digits=12, decimal_places=2)
    grand_total = models.DecimalField(max_digits=12, decimal_places=2)
    shipping_method = models.TextField()
    tracking_number = models.TextField()
    coupon_code = models.TextField(null=True)
    is_gift = models.BooleanField()
    customer_note = models.TextField()
    billing_address_id = models.BigIntegerField()
    shipping_address_id = models.BigIntegerField()

    class Meta:
        app_label = "shop"


def show(request, number):
    order = Order.objects.get(id=number, status="paid", currency__iexact="EUR")
    others = Order.objects.filter(customer_id=order.customer_id)
    return JsonResponse(
        {
            "tracking": order.tracking_number,
            "latest": [each.id for each in others.order_by("-id")[:3]],
            "orders": others.count(),
        }
    )


@transaction.atomic
def add_note(request, number):
    order = Order.objects.select_for_update().get(id=number)
    order.customer_note, order.subtotal = request.POST["note"], F("subtotal") + 1
    order.save(update_fields=["customer_note", "subtotal", "updated_at"])
    order.refresh_from_db()
    return JsonResponse({"tracking": order.tracking_number, "note": order.customer_note})


urlpatterns = [path("orders/<int:number>", show), path("orders/<int:number>/note", add_note)]
wsgi = get_wsgi_application()
